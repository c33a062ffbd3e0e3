"""Time a network in bfloat16 on one thread of this CPU, and print JSON. Usage: python cpu_race.py NETWORK_FOLDER

Run it with TF_ENABLE_ONEDNN_OPTS=1: Grappler's bfloat16 rewrite for CPUs needs oneDNN.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tensorflow as tf
from alternation import take_turns
from freezing import freeze
from networks import convert
from sessions import Arrays, Runner, frozen_runner, saved_model_runner

ROUNDS = 11
GRAPPLER_BFLOAT16 = {"auto_mixed_precision_onednn_bfloat16": "ON"}
Form = Callable[[Arrays], object]  # Runs a model on one batch.


def milliseconds(network: Path, converted: Path, rounds: int = ROUNDS) -> dict[str, dict[str, float]]:
    """Return each form's median time, for the held-out batch and for its first row."""
    model, batch = network / "model", dict(np.load(network / "heldout.npz"))
    frozen = freeze(model).graph.as_graph_def()
    forms = {
        "float32": _in_session(saved_model_runner(model, batch), batch),
        "grappler": _in_session(saved_model_runner(model, batch, **GRAPPLER_BFLOAT16), batch),
        "grappler-frozen": _in_session(frozen_runner(frozen, batch, **GRAPPLER_BFLOAT16), batch),
        **({"openvino": _in_openvino(model)} if find_spec("openvino") else {}),
        "mprewrite": _in_session(saved_model_runner(converted, batch), batch),
    }
    times = {}
    for size, inputs in (("batch", batch), ("row", {name: array[:1] for name, array in batch.items()})):
        for run in forms.values():
            run(inputs)  # The first run optimizes the graph, and lays the weights out.
        seconds = take_turns({form: partial(_cpu_seconds, run, inputs) for form, run in forms.items()}, rounds)
        times[size] = {form: 1000 * statistics.median(turns) for form, turns in seconds.items()}
    return times


def _in_session(runner: Runner, batch: Arrays) -> Form:
    tensors = dict(zip(batch, runner.feeds, strict=True))
    return lambda inputs: replace(runner, feeds={tensors[name]: array for name, array in inputs.items()}).run()


def _in_openvino(model: Path) -> Form:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    form: Form = openvino.Core().compile_model(str(model), "CPU", settings).create_infer_request().infer
    return form


def _cpu_seconds(run: Form, inputs: Arrays) -> float:
    """Time one run by the process's CPU clock, which other work on the machine moves little."""
    start = time.process_time()
    run(inputs)
    return time.process_time() - start


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)  # Sessions share one pool, which eager ops may size.
    network = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(milliseconds(network, convert(network, Path(scratch, "model"), ["--target", "cpu"]))))
