"""The switchable rounding gives what a cast to half gives, and changes nothing when it is off."""

import numpy as np
import pytest
import tensorflow as tf

from mprewrite.edit.rounding import add_rounding, setting
from mprewrite.ir.dtypes import HALF_FORMATS
from mprewrite.ir.to_proto import to_graph_def
from support.graphs import graph_of, normal, session_on
from support.models import model_from

NUMBERS = np.float32([*(normal(512) * np.logspace(-9, 3, 512)), 0, np.inf, -np.inf, np.nan])


def rounded(half, row):
    (program,) = model_from(graph_of(lambda x: x, x=NUMBERS)).programs
    add_rounding([(0, program.main.find("y:0"))], 1, half)
    graph = to_graph_def(program, set(program.main), ())
    gather = next(node.name for node in graph.node if node.op == "ResourceGather")
    with session_on(graph) as session:
        return session.run("y:0", {"x:0": NUMBERS, f"{gather}:0": row})


@pytest.mark.parametrize("name", HALF_FORMATS)
def test_rounding_is_that_of_a_cast(name):
    half = HALF_FORMATS[name]
    expected, actual = tf.cast(tf.cast(NUMBERS, name), tf.float32).numpy(), rounded(half, setting(half))
    np.testing.assert_allclose(actual, expected, rtol=2.0**-half.fraction_bits)
    assert np.mean(actual == expected) > 0.9  # Ties may go the other way.
    np.testing.assert_array_equal(rounded(half, [0, 0, 0]), NUMBERS)
