"""The speed tables: what they count, and how they show it."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import speed
import tensorflow as tf
from alternation import take_turns
from cpu_race import milliseconds
from gpu_work import bytes_written, count_work, kernels, step_kernels
from networks import exported
from sessions import saved_model_runner
from trainers import TRAINERS, step_of

import mprewrite

ROWS, WIDTH = 4, 16


@pytest.fixture(scope="module")
def matmul_and_tanh(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("model")
    module.weights = tf.Variable(tf.eye(WIDTH))
    serve = tf.function(lambda x: tf.reshape(tf.tanh(x @ module.weights), [2 * tf.shape(x)[0], -1]), autograph=False)
    tf.saved_model.save(module, str(folder), serve.get_concrete_function(tf.TensorSpec([None, WIDTH])))
    return folder


def test_kernels_leave_out_shapes_and_views_and_include_casts(matmul_and_tanh):
    assert kernels(matmul_and_tanh) == 2
    assert kernels(matmul_and_tanh, with_grappler=True) == 2 + 3  # The input, the weights and the output are cast.


def test_a_step_counts_the_writes_that_no_output_needs():
    weights = tf.Variable(tf.ones(4))

    @tf.function
    def step(x):
        weights.assign_sub(tf.tanh(x))
        return tf.exp(x)

    assert step_kernels(step, tf.ones(4)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("convnet", 0.6), ("resnet", 0.6), ("transformer", 0.8)])
def test_a_float16_step_launches_fewer_kernels_than_under_the_keras_policy(name, most):
    ours, theirs = (step_kernels(*step_of(TRAINERS[name], each, "float16")) for each in ("mprewrite", "keras"))
    assert ours <= most * theirs


def test_bytes_are_those_of_computed_tensors(matmul_and_tanh):
    runner = saved_model_runner(matmul_and_tanh, {"x": np.ones((ROWS, WIDTH), np.float32)}, remapping="OFF")
    assert bytes_written(runner) == 2 * ROWS * WIDTH * 4


def test_contenders_open_rounds_in_turn():
    clock = partial(next, iter(range(6)))
    assert take_turns({"a": clock, "b": clock}, rounds=3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


@pytest.mark.parametrize(("shows_speedup", "first", "mean"), [(True, "2.00x", "4.00x"), (False, "0.50x", "0.25x")])
def test_a_table_ends_with_the_geometric_mean_of_its_ratios(shows_speedup, first, mean):
    costs = {"a": {"float32": 20, "mprewrite": 10}, "b": {"float32": 80, "mprewrite": 10}}
    lines = speed.Table("Title", shows_speedup=shows_speedup).markdown(costs).splitlines()
    assert (lines[4], lines[-1]) == (f"| a | 20 | 10 | {first} |", f"| Geometric mean |  |  | {mean} |")


@pytest.mark.parametrize(("flags", "words"), [("avx2 avx512_bf16", "has bfloat16"), ("avx2 f16c", "has no bfloat16")])
def test_the_race_says_whether_the_cpu_has_bfloat16(tmp_path, flags, words):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    assert words in speed.describe_cpu(tmp_path / "cpuinfo")


def test_the_command_prints_four_tables(tmp_path, capsys, monkeypatch):
    converted = tmp_path / "converted"
    mprewrite.rewrite(exported("digits", tmp_path) / "model", converted, mprewrite.Options(verify=False))
    # In this process, since starting TensorFlow four times would take longer than all the rest.
    scripts = {"gpu_work.py": count_work, "cpu_race.py": partial(milliseconds, rounds=1)}
    monkeypatch.setattr(speed, "measure", lambda script, network, with_onednn: scripts[script](network, converted))
    speed.main([str(tmp_path), "digits"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| digits")]
    times, for_one_row, launches, written = rows
    assert len(times) == len(for_one_row) == (10 if find_spec("openvino") else 8)
    assert (len(launches), len(written)) == (6, 6)
    assert int(launches[3]) < int(launches[2])  # Grappler casts every weight, and mprewrite none.
    assert float(written[3]) < float(written[1])
