"""Write StableHLO for the float32, Grappler, mprewrite and --xla forms of each model, for time_stablehlo.py to run."""

import argparse
import shlex
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from lowering import Lowered, lower
from networks import DIGITS, TRAINING_STEP, convert, exported
from stablehlo_folder import BASELINE, StablehloFolder

FORMS = (BASELINE, "grappler", "mprewrite", "xla")
OWN_FLAGS = {"mprewrite": [], "xla": ["--xla"]}  # Of the forms that mprewrite converts.
# Large enough that an H100 spends its time in kernels, not in launching them. Digits is there for its outputs.
GPU_BATCHES = {
    DIGITS: 128,
    "resnet50": 128,
    "distilbert-sst2": 512,
    "distilbert-512": 64,
    "distilgpt2": 256,
    "flan-t5-small": 512,
    "keras-ResNet50": 256,
    "keras-MobileNetV2": 512,
    "keras-EfficientNetV2B0": 512,
    TRAINING_STEP: 64,
}


def lower_form(network: Path, form: str, batch: int | None, flags: Sequence[str]) -> Lowered:
    """Lower one form of a network, for its held-out inputs repeated to `batch` rows."""
    with np.load(network / "heldout.npz") as heldout:
        inputs = {name: np.resize(rows, (batch or len(rows), *rows.shape[1:])) for name, rows in heldout.items()}
    if form not in OWN_FLAGS:
        return lower(network / "model", inputs, with_grappler=form == "grappler")
    with tempfile.TemporaryDirectory() as scratch:
        return lower(convert(network, Path(scratch, "model"), [*flags, *OWN_FLAGS[form]]), inputs)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write; forms that are there and not written again stay")
    parser.add_argument("--networks", type=Path, default=Path("out/benchmark"), help="where exported models are kept")
    parser.add_argument("--models", nargs="+", default=list(GPU_BATCHES), help=f"default: {' '.join(GPU_BATCHES)}")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--label", default="mprewrite", help="the mprewrite form's name; the xla form adds -xla")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for mprewrite, as in --flags='--target gpu'")
    parser.add_argument("--batch", type=int, help="rows for every model, in place of sizes that suit an H100")
    options = parser.parse_args(argv)
    if options.label in (BASELINE, "grappler"):
        parser.error(f"--label {options.label} would replace the form of that name")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Write every form that can be written, and return 1 if any could not."""
    options = parse(argv)
    folder, failures = StablehloFolder(options.folder), []
    for model in options.models:
        for form in options.forms:
            label = {"mprewrite": options.label, "xla": f"{options.label}-xla"}.get(form, form)
            try:
                network = exported(model, options.networks)
                lowered = lower_form(network, form, options.batch or GPU_BATCHES.get(model), options.flags)
            except Exception:
                traceback.print_exc()
                failures.append(f"{model}/{label}")
                continue
            if form == "xla" and not lowered.takes_every_argument:
                print(f"left out {model}/{label}: it is compiled in parts, and joining them makes constants of inputs")
                continue
            folder.add(model, label, lowered.text, lowered.arguments, lowered.outputs)
            print(f"wrote {model}/{label}", flush=True)
    if failures:
        print("could not write", *failures, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
