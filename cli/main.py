"""The entry point and its exit codes."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

import mprewrite
from mprewrite.cli import summary
from mprewrite.cli.arguments import options_of, parse
from mprewrite.cli.terminal import open_closed_streams, show, working

OUR_BUG, REFUSED, GATE_UNMET, INTERRUPTED = 1, 2, 3, 130


def _rewrite(given: argparse.Namespace) -> int:
    options = options_of(given)
    try:
        with working(shows_progress=not given.quiet, shows_errors=given.verbose) as announce:
            report = mprewrite.rewrite(given.model, given.out_dir, options, progress=announce)
    except mprewrite.GateError as error:
        if not given.quiet:
            show(summary.rewrite_summary(error.report, given.verbose))
        show(iter([*summary.warnings(error.report), (f"mprewrite: {error}", "red")]), to_stderr=True)
        return GATE_UNMET
    for name, text in report.dumps.items() if options.dry_run else []:
        show((line, "") for line in (f"# after {name}", *text.splitlines()))
    if not given.quiet:
        show(summary.rewrite_summary(report, given.verbose))
        page = os.path.join(given.out_dir, "mprewrite-report.html")
        show(iter([("Dry run: nothing was written." if options.dry_run else f"Wrote {given.out_dir}; see {page}", "")]))
    show(summary.warnings(report), to_stderr=True)
    return 0


def _dispatch(command: str, given: argparse.Namespace) -> int:
    if command == "rewrite":
        return _rewrite(given)
    status, warnings = 0, []
    with working(shows_progress=False, shows_errors=getattr(given, "verbose", False)):
        if command == "inspect":
            lines = summary.description_summary(mprewrite.inspect(given.model))
        elif command == "bench":
            timing = mprewrite.bench(given.model, given.other, options_of(given), runs=given.runs)
            lines, warnings = summary.timing_summary(timing), list(timing.warnings)
        else:
            comparison = mprewrite.compare(given.model, given.other, options_of(given))
            lines, status = summary.comparison_summary(comparison), 0 if comparison.passed else GATE_UNMET
    show(lines)
    show(((f"warning: {text}", "yellow") for text in warnings), to_stderr=True)
    return status


def main(arguments: list[str]) -> int:
    """Run one command and return its exit status."""
    try:
        return _dispatch(*parse(arguments))
    except mprewrite.MprewriteError as error:
        show(iter([(f"mprewrite: {error}", "red")]), to_stderr=True)
        return REFUSED
    except KeyboardInterrupt:
        print("mprewrite: interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        print("mprewrite: this is a bug in mprewrite. Please report it with the lines above.", file=sys.stderr)
        return OUR_BUG


def run() -> NoReturn:
    """Run the command on the command line, and end the process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A pipeline's timeout gets the same clean-up.
    open_closed_streams()
    status = main(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # Freeing TensorFlow and the IR object by object takes seconds.
