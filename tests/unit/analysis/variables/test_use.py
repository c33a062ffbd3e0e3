import pytest
import tensorflow as tf

from support.graphs import v1
from support.models import analysed, names, weight

raw = tf.raw_ops


def accesses(build):
    found = analysed(build)
    (variable,) = found.model.variables
    return found.use.of[variable], found.use


@pytest.mark.parametrize("is_resource", [True, False])
def test_initializer_and_saver_are_no_writes(is_resource):
    def build(x):
        v1.get_variable("w", (4, 8), use_resource=is_resource)
        v1.train.Saver()

    found, use = accesses(build)
    assert (names(found.loads), found.writes, found.escapes, use.writes()) == (["w/Assign"], [], [], {})
    assert sorted((entry.op.op, entry.key) for entry in found.entries) == [("RestoreV2", "w"), ("SaveV2", "w")]


def test_handle_is_followed_into_a_function():
    def build(x):
        @tf.function(autograph=False)
        def step():
            raw.AssignAddVariableOp(resource=w.handle, value=x, name="add")
            return raw.ReadVariableOp(resource=w.handle, dtype=tf.float32, name="read")

        w = weight(shape=(4, 8))
        step()

    found, use = accesses(build)
    assert (names(found.writes), names(use.writes()), found.escapes) == (["add"], ["add"], [])
    assert names(found.reads) == ["read", "w/Read/ReadVariableOp"]


def test_assignment_from_a_placeholder_is_a_load():
    def build(x):
        handle = weight(shape=(4, 8)).handle
        raw.AssignVariableOp(resource=handle, value=x, name="load")
        raw.AssignVariableOp(resource=handle, value=-x, name="write")

    found, _ = accesses(build)
    assert (names(found.loads), names(found.writes)) == (["load", "w/Assign"], ["write"])


def test_handle_escapes_into_an_op_that_is_not_understood():
    found, _ = accesses(lambda x: raw.SerializeTensor(tensor=weight().handle, name="strange"))
    assert names(found.escapes) == ["strange"]
