"""The commands, their flags and their help."""

from __future__ import annotations

import argparse
import difflib
import os
import re
import textwrap
from functools import partial
from importlib import metadata
from typing import Any, NoReturn

from mprewrite import UsageError
from mprewrite.options import PASS_NAMES

COMMANDS = {
    "inspect": "Show a model's signatures, variables and dtypes, and whether it trains.",
    "compare": "Run two models on the same inputs. Exits 3 if an output or a training update differs too much.",
    "bench": "Time two models in alternation on this machine's device.",
}
_MODEL = "a SavedModel folder, a .keras or .h5 file, a .meta checkpoint, or a GraphDef"
_SAMPLES = "real inputs: .npy, .npz, CSV, TSV, JSON, JSON Lines, TFRecord, a Serving warm-up file or a folder of images"
_PASSES = "passes:\n" + textwrap.fill(
    ", ".join(PASS_NAMES), 78, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
)
_OTHER_COMMANDS = """other commands:
  mprewrite inspect MODEL   signatures, variables, dtypes, whether it trains
  mprewrite compare A B     each output's error, as a pipeline gate
  mprewrite bench A B       time both on this machine's device"""
_EXIT_CODES = """exit codes:
  0    success
  1    a bug in mprewrite
  2    bad usage, or a model that cannot be handled
  3    a gate is not met, or compare found too large a difference
  130  interrupted"""


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a second that differs. argparse would silently drop the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if hasattr(namespace, self.dest) and getattr(namespace, self.dest) != value:
            raise UsageError(f"{flag} is given twice, as {getattr(namespace, self.dest)} and as {value}. Keep one.")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError instead of exiting, and omits the flags that were not given."""

    def __init__(self, **settings: Any) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, formatter_class=layout, **settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # So that `-1,1` is a value, and no flag.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_config(self) -> None:
        """Add --config, which may set whatever the flags added so far do."""
        self.set_defaults(settable={action.dest for action in self._actions})
        meaning = "options under [tool.mprewrite] or at top level; flags win"
        self.add_argument("--config", action=_Once, metavar="FILE.toml", help=meaning)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", default=False, help="print the result as one JSON object")


def _add_inputs(group: Any) -> None:
    once, many = partial(group.add_argument, action=_Once), partial(group.add_argument, action="append")
    many("--samples", metavar="FILE|DIR", help=f"{_SAMPLES}; repeatable")
    once("--columns", metavar="A,B,C", help="the table's columns, in order, that make a vector input")
    once("--batch-size", type=int, metavar="N", help="cut the samples into batches of N rows")
    once("--pixel-range", metavar="LOW,HIGH", help="black and white in a float image, such as -1,1")
    once("--signature", metavar="NAME", help="use this signature alone")
    many("--input", dest="inputs", metavar="T", help="a tensor that is fed; repeatable")
    many("--output", dest="outputs", metavar="T", help="a tensor that is fetched; repeatable")


def _add_criteria(group: Any) -> None:
    add = group.add_argument
    add("--tolerance", action=_Once, type=float, metavar="E", help="largest error on the samples (default 0.01)")
    meaning = "judge an output by error, top1, cosine or overlap, or ignore it; repeatable"
    add("--metric", dest="metrics", action="append", metavar="OUTPUT=KIND[:LIMIT]", help=meaning)


def _rewrite_parser() -> _Parser:
    parser = _Parser(
        prog="mprewrite",
        usage="mprewrite MODEL OUT_DIR [options]",
        description="Turn a saved TensorFlow model into a mixed-precision one.",
        epilog=f"{_PASSES}\n\n{_OTHER_COMMANDS}\n\n{_EXIT_CODES}",
    )
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    # With nargs="?", a flag between the two paths would end the positional arguments.
    where = "where the result and its reports go; a dry run needs none"
    parser.add_argument("out_dir", metavar="OUT_DIR", default=None, help=where).required = False
    parser.add_argument("--version", action="version", version=f"mprewrite {metadata.version('mprewrite')}")
    add = parser.add_argument_group("precision").add_argument
    meaning = "default float16, or bfloat16 for a CPU or a bfloat16 model; float32 makes it plain"
    add("--dtype", metavar="float16|bfloat16|float32", help=meaning)
    add("--weights", metavar="auto|half|float32", help="store in half what half ops read (default), all, or nothing")
    add("--keep-float32", action="append", metavar="P", help="an op type or node-name glob to keep; repeatable")
    add("--force-half", action="append", metavar="P", help="an op type or node-name glob to make half; repeatable")
    add = parser.add_argument_group("speed").add_argument
    meaning = "any is tuned for a GPU and runs on a CPU too (default); gpu may need one; cpu is for one with bfloat16"
    add("--target", action=_Once, metavar="any|gpu|cpu", help=meaning)
    meaning = "make constants of the weights that nothing writes (default with --target cpu)"
    add("--freeze", action=argparse.BooleanOptionalAction, help=meaning)
    add("--tune", action="store_true", help="time several forms on this machine, and write the fastest that holds")
    group = parser.add_argument_group("verification")
    _add_inputs(group)
    _add_criteria(group)
    group.add_argument("--no-verify", dest="verify", action="store_false", help="do not run the model")
    group = parser.add_argument_group("gates: if one is unmet, exit 3 and write nothing")
    add = partial(group.add_argument, action=_Once)
    add("--require", metavar="probed|verified", help="the weakest verdict to accept")
    add("--min-half-share", type=float, metavar="S", help="the least share of the work in half, from 0 to 1")
    add("--min-speedup", type=float, metavar="R", help="the least speed on this machine, as a multiple of the input's")
    add = parser.add_argument_group("loss scaling").add_argument
    add("--loss-scale", metavar="dynamic|none|NUMBER|FILE.json", help="default dynamic; none for bfloat16")
    add("--initial-scale", type=float, metavar="S", help="default 32768")
    add("--growth-steps", type=int, metavar="N", help="finite steps before the scale doubles (default 2000)")
    add("--min-scale", type=float, metavar="S", help="default 1, or less while the loss is finite")
    add = parser.add_argument_group("output").add_argument
    meaning = "compile the numeric core with XLA, or take compilation off (default: as in the input)"
    add("--xla", action=argparse.BooleanOptionalAction, help=meaning)
    add("--onnx", action="store_true", help="also write OUT_DIR/model.onnx")
    add("--opset", type=int, metavar="N", help="the ONNX opset (default 17)")
    add("--skip", action="append", metavar="PASS", help="leave out one of the passes below; repeatable")
    add("--dump-after", action="append", metavar="PASS", help="write the graph as text after a pass; repeatable")
    add("--dry-run", action="store_true", help="decide and summarize, but write nothing")
    add("--overwrite", action="store_true", help="replace an OUT_DIR that is not empty")
    add("--quiet", action="store_true", default=False, help="print only warnings and errors")
    add("--verbose", action="store_true", default=False, help="list every finding and kept op, and TensorFlow's errors")
    parser.add_config()
    parser.add_json()
    return parser


def _command_parser(command: str) -> _Parser:
    parser = _Parser(prog=f"mprewrite {command}", description=textwrap.fill(COMMANDS[command], 78), epilog=_EXIT_CODES)
    parser.add_argument("model", metavar="MODEL" if command == "inspect" else "A", help=_MODEL)
    if command == "compare":
        parser.add_argument("other", metavar="B", help="another such model, or a model.onnx")
        _add_criteria(parser)
        meaning = "gpu emulates a GPU's kernels if this machine has none"
        parser.add_argument("--target", action=_Once, metavar="any|gpu|cpu", help=meaning)
    if command == "bench":
        parser.add_argument("other", metavar="B", help="another such model")
        parser.add_argument("--runs", type=int, default=30, metavar="N", help="timed runs of each model (default 30)")
    if command != "inspect":
        _add_inputs(parser)
        parser.add_argument("--verbose", action="store_true", default=False, help="show TensorFlow's errors in full")
        parser.add_config()
    parser.add_json()
    return parser


def parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """Return the command and its flags. Arguments that name no command ask for a rewrite."""
    if arguments and arguments[0] in COMMANDS:
        return arguments[0], _command_parser(arguments[0]).parse_args(arguments[1:])
    parser = _rewrite_parser()
    _refuse_mistyped_command(parser.parse_known_args(arguments)[0].model)
    return "rewrite", parser.parse_args(arguments)


def asks_for_json(arguments: list[str]) -> bool:
    """Return whether --json is among the flags, even if they cannot be parsed."""
    return "--json" in arguments[: arguments.index("--") if "--" in arguments else None]


def _refuse_mistyped_command(word: str) -> None:
    """Raise UsageError if what stands for MODEL is a plain word that names no file, folder or checkpoint."""
    if not re.fullmatch(r"[A-Za-z]+", word) or os.path.lexists(word) or os.path.lexists(f"{word}.meta"):
        return
    if word in COMMANDS:
        raise UsageError(f"The command {word} must come before any flag. Run `mprewrite {word} ...`.")
    nearest = difflib.get_close_matches(word.lower(), [*COMMANDS, "--help", "--version"], 1)
    cure = f"Did you mean `mprewrite {nearest[0]}`?" if nearest else "To convert, run `mprewrite MODEL OUT_DIR`."
    cause = f"{word} is not a command, and a model of that name does not exist"
    raise UsageError(f"{cause}. {cure} The commands are {', '.join(COMMANDS)}.")
