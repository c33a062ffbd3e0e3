"""Race training steps against Keras' policies, and print the table of docs/training.md.

Usage: python training_race.py [NETWORK...]

Steps are timed in bfloat16 on one thread of this CPU. Kernels are counted in float16, for a GPU that is not there.
"""

import os
import statistics
import sys
import time
from functools import partial

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="1", TF_CPU_ALLOCATOR_USE_BFC="true")

import tensorflow as tf
from alternation import take_turns
from gpu_work import step_kernels
from trainers import TRAINERS, VARIANTS, Trainer, step_of

ROUNDS, PEAKS, FIRST_CALLS = 41, 5, 3
COLUMNS = ("float32, ms", "Keras, ms", "mprewrite, ms", "Lead", "Peak memory", "Loss", "GPU kernels", "First call")


def seconds_of(step, batch):
    start = time.process_time()
    float(step(batch)["loss"])
    return time.process_time() - start


def loss_and_peak(step, batch):
    peaks = []
    for _ in range(PEAKS):  # The order of ops varies from step to step.
        tf.config.experimental.reset_memory_stats("CPU:0")
        loss, memory = float(step(batch)["loss"]), tf.config.experimental.get_memory_info("CPU:0")
        peaks.append(memory["peak"] - memory["current"])
    return loss, statistics.median(peaks)


def first_call_ratio(trainer: Trainer) -> float:
    def first_call(variant):
        return seconds_of(*step_of(trainer, variant, "float16"))

    seconds = take_turns({variant: partial(first_call, variant) for variant in ("float32", "mprewrite")}, FIRST_CALLS)
    return statistics.median(seconds["mprewrite"]) / statistics.median(seconds["float32"])


def race(trainer: Trainer) -> tuple[float, list[str]]:
    """Return mprewrite's lead over Keras, and the cells of the network's row."""
    steps = {variant: step_of(trainer, variant, "bfloat16") for variant in VARIANTS}
    seconds = take_turns({variant: partial(seconds_of, *step) for variant, step in steps.items()}, ROUNDS)
    times = [1000 * statistics.median(seconds[variant][2:]) for variant in VARIANTS]
    losses, peaks = zip(*(loss_and_peak(*steps[variant]) for variant in VARIANTS), strict=True)
    theirs, ours = (step_kernels(*step_of(trainer, variant, "float16")) for variant in VARIANTS[1:])
    lead = times[1] / times[2]
    ratios = [f"**{lead:.2f}x**", f"{peaks[2] / peaks[1]:.2f}x", f"{losses[2] / losses[0] - 1:+.1%}"]
    kernels = f"{ours / theirs:.2f}x ({ours} of {theirs})"
    return lead, [*(f"{each:.1f}" for each in times), *ratios, kernels, f"{first_call_ratio(trainer):.1f}x"]


def main(names: list[str]) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print("| Network", *COLUMNS, sep=" | ", end=" |\n|---|" + "--:|" * len(COLUMNS) + "\n")
    leads = []
    for name in names:
        lead, cells = race(TRAINERS[name])
        leads.append(lead)
        print(f"| {name}", *cells, sep=" | ", end=" |\n", flush=True)
    print(f"Geometric mean of the leads: {statistics.geometric_mean(leads):.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or list(TRAINERS))
