"""The flags, and the Options that they stand for."""

from __future__ import annotations

import argparse
from dataclasses import fields
from importlib import metadata
from typing import Any, NoReturn

from mprewrite import Options, UsageError

COMMANDS = {
    "inspect": "Show a model's signatures, variables and dtypes, and whether it trains.",
    "compare": "Run two models on the same inputs. Exits 3 if an output differs by more than the tolerance.",
    "bench": "Time two models in alternation on this machine's device.",
}
_OTHER_COMMANDS = """other commands:
  mprewrite inspect MODEL   signatures, variables, dtypes, whether it trains
  mprewrite compare A B     each output's error, as a pipeline gate
  mprewrite bench A B       time both on this machine's device"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _add_inputs(group: Any) -> None:
    group.add_argument(
        "--samples", metavar="FILE|DIR", help="real inputs: .npz files, one batch each, keyed by input name"
    )
    group.add_argument("--signature", metavar="NAME", help="use this signature alone")
    group.add_argument("--input", dest="inputs", action="append", metavar="T", help="a tensor that is fed; repeatable")
    group.add_argument(
        "--output", dest="outputs", action="append", metavar="T", help="a tensor that is fetched; repeatable"
    )


def _add_tolerance(group: Any) -> None:
    group.add_argument("--tolerance", type=float, metavar="E", help="largest error on the samples (default 0.01)")


def _rewrite_parser() -> _Parser:
    parser = _Parser(
        prog="mprewrite",
        usage="mprewrite MODEL OUT_DIR [options]",
        description="Turn a saved TensorFlow model into a mixed-precision one.",
        epilog=_OTHER_COMMANDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", metavar="MODEL", help="a SavedModel folder, a .meta checkpoint, or a GraphDef")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="where the result and its reports go")
    parser.add_argument("--version", action="version", version=f"mprewrite {metadata.version('mprewrite')}")
    add = parser.add_argument_group("precision").add_argument
    add("--dtype", metavar="float16|bfloat16", help="the half format (default float16)")
    add("--weights", metavar="auto|float32", help="auto stores in half what is never written (default)")
    add("--keep-float32", action="append", metavar="P", help="an op type or node-name glob to keep; repeatable")
    add("--force-half", action="append", metavar="P", help="an op type or node-name glob to lower; repeatable")
    group = parser.add_argument_group("verification")
    _add_inputs(group)
    _add_tolerance(group)
    group.add_argument("--no-verify", dest="verify", action="store_false", help="do not run the model")
    add = parser.add_argument_group("loss scaling").add_argument
    add("--loss-scale", metavar="dynamic|none|NUMBER|FILE.json", help="default dynamic; none for bfloat16")
    add("--initial-scale", type=float, metavar="S", help="default 32768")
    add("--growth-steps", type=int, metavar="N", help="finite steps before the scale doubles (default 2000)")
    add("--min-scale", type=float, metavar="S", help="default 1")
    add = parser.add_argument_group("output").add_argument
    add("--onnx", action="store_true", help="also write OUT_DIR/model.onnx")
    add("--opset", type=int, metavar="N", help="the ONNX opset (default 17)")
    add("--skip", action="append", metavar="PASS", help="leave a pass out; repeatable")
    add("--dump-after", action="append", metavar="PASS", help="write the graph as text after a pass; repeatable")
    add("--dry-run", action="store_true", help="decide and summarize, but write nothing")
    add("--overwrite", action="store_true", help="replace an OUT_DIR that is not empty")
    add("--quiet", action="store_true", default=False, help="print only warnings and errors")
    add("--verbose", action="store_true", default=False, help="list every finding and every op kept in float32")
    return parser


def parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    if not arguments or arguments[0] not in COMMANDS:
        return "rewrite", _rewrite_parser().parse_args(arguments)
    command = arguments[0]
    parser = _Parser(prog=f"mprewrite {command}", description=COMMANDS[command])
    parser.add_argument("model", metavar="MODEL" if command == "inspect" else "A")
    if command != "inspect":
        parser.add_argument("other", metavar="B")
        _add_inputs(parser)
    if command == "compare":
        _add_tolerance(parser)
    if command == "bench":
        parser.add_argument("--runs", type=int, default=30, metavar="N", help="timed runs of each model (default 30)")
    return command, parser.parse_args(arguments[1:])


def options_of(given: argparse.Namespace) -> Options:
    return Options(**{item.name: getattr(given, item.name) for item in fields(Options) if hasattr(given, item.name)})
