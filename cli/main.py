"""The entry point and its exit codes."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NoReturn

import mprewrite
from mprewrite.cli import summary
from mprewrite.cli.arguments import asks_for_json, parse
from mprewrite.cli.config import options_of
from mprewrite.cli.signals import stopping_on_signals
from mprewrite.cli.terminal import prepare_streams, show, show_json, working
from mprewrite.report import json_line
from mprewrite.summary import report_warnings, rewrite_summary

OUR_BUG, REFUSED, GATE_UNMET, INTERRUPTED = 1, 2, 3, 130


def _rewrite(given: argparse.Namespace) -> int:
    options = options_of(given)
    if given.out_dir is None and not options.dry_run:
        raise mprewrite.UsageError("OUT_DIR is required. Give a folder for the result, or --dry-run to write nothing.")
    unmet = None
    try:
        with working(shows_progress=not given.quiet, shows_errors=given.verbose) as announce:
            report = mprewrite.rewrite(given.model, given.out_dir, options, progress=announce)
    except mprewrite.GateError as error:
        report, unmet = error.report, error
    if options.dry_run and not unmet:
        show(summary.dumps(report), to_stderr=given.json)
    if given.json:
        show_json(report.to_json())
    elif not given.quiet:
        show(rewrite_summary(report, given.verbose))
        if not unmet:
            show(summary.destination(None if options.dry_run else given.out_dir))
    show(report_warnings(report), to_stderr=True)
    if unmet:
        show([(f"mprewrite: {unmet}", "red")], to_stderr=True)
    return GATE_UNMET if unmet else 0


def _dispatch(command: str, given: argparse.Namespace) -> int:
    if command == "rewrite":
        return _rewrite(given)
    result: mprewrite.Description | mprewrite.Timing | mprewrite.Comparison
    status, warnings = 0, []
    conclusion: dict[str, object] = {}  # What --json prints beside the result's fields.
    with working(shows_progress=False, shows_errors=getattr(given, "verbose", False)):
        if command == "inspect":
            result = mprewrite.inspect(given.model)
            lines = summary.description_summary(result)
        elif command == "bench":
            result = mprewrite.bench(given.model, given.other, options_of(given), runs=given.runs)
            lines, warnings = summary.timing_summary(result), list(result.warnings)
            conclusion = {"speedup": result.speedup}
        else:
            result = mprewrite.compare(given.model, given.other, options_of(given))
            lines, status = summary.comparison_summary(result), 0 if result.passed else GATE_UNMET
            conclusion = {"passed": result.passed}
    if given.json:
        show_json(json_line(vars(result) | conclusion))
    else:
        show(lines)
    show(((f"warning: {text}", "yellow") for text in warnings), to_stderr=True)
    return status


def main(arguments: list[str], signal_handling: Callable[[], AbstractContextManager[None]] = nullcontext) -> int:
    """Run one command and return its exit status."""
    try:
        with signal_handling():
            return _dispatch(*parse(arguments))
    except mprewrite.MprewriteError as error:
        status, message = REFUSED, str(error)
    except KeyboardInterrupt:
        status, message = INTERRUPTED, "interrupted."
    except Exception:
        traceback.print_exc()
        status, message = OUR_BUG, "this is a bug in mprewrite. Please report it with the traceback."
    show([(f"mprewrite: {message}", "red")], to_stderr=True)
    if asks_for_json(arguments):
        with suppress(mprewrite.UsageError):  # Standard output may be the very fault.
            show_json(json_line({"error": message, "exit_code": status}))
    return status


def run() -> NoReturn:
    """Run the command on the command line, and end the process."""
    prepare_streams()
    status = main(sys.argv[1:], stopping_on_signals)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # Freeing TensorFlow and the IR object by object takes seconds.
