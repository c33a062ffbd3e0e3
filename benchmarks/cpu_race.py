"""Time a network in bfloat16 on one thread of this CPU, and print JSON. Usage: python cpu_race.py NETWORK_FOLDER

Run it with TF_ENABLE_ONEDNN_OPTS=1: Grappler's bfloat16 rewrite for CPUs needs oneDNN.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tensorflow as tf
from alternation import take_turns
from freezing import freeze
from networks import convert
from sessions import Arrays, frozen_runner, saved_model_runner

ROUNDS = 11
GRAPPLER_BFLOAT16 = {"auto_mixed_precision_onednn_bfloat16": "ON"}
Form = Callable[[], object]  # Runs a model on its batch.


def milliseconds(network: Path, converted: Path, rounds: int = ROUNDS) -> dict[str, dict[str, float]]:
    """Return each form's median time, for the held-out batch and for its first row."""
    batch = dict(np.load(network / "heldout.npz"))
    sizes = {"batch": batch, "row": {name: array[:1] for name, array in batch.items()}}
    return {size: race(network / "model", converted, inputs, rounds) for size, inputs in sizes.items()}


def race(model: Path, converted: Path, inputs: Arrays, rounds: int) -> dict[str, float]:
    """Load every form afresh and time it. oneDNN lays the weights out for the first batch size that it sees."""
    forms: dict[str, Form] = {
        "float32": saved_model_runner(model, inputs).run,
        "grappler": saved_model_runner(model, inputs, **GRAPPLER_BFLOAT16).run,
        "grappler-frozen": frozen_runner(freeze(model).graph.as_graph_def(), inputs, **GRAPPLER_BFLOAT16).run,
        **({"openvino": _in_openvino(model, inputs)} if find_spec("openvino") else {}),
        "mprewrite": saved_model_runner(converted, inputs).run,
    }
    for run in forms.values():
        run()  # The first run optimizes the graph.
    seconds = take_turns({form: partial(_cpu_seconds, run) for form, run in forms.items()}, rounds)
    return {form: 1000 * statistics.median(turns) for form, turns in seconds.items()}


def _in_openvino(model: Path, inputs: Arrays) -> Form:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    return partial(openvino.Core().compile_model(str(model), "CPU", settings).create_infer_request().infer, inputs)


def _cpu_seconds(run: Form) -> float:
    """Time one run by the process's CPU clock, which other work on the machine moves little."""
    start = time.process_time()
    run()
    return time.process_time() - start


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)  # Sessions share one pool, which eager ops may size.
    network = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(milliseconds(network, convert(network, Path(scratch, "model"), ["--target", "cpu"]))))
