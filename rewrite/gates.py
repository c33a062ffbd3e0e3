"""--require, --min-half-share and --min-speedup: the conditions under which a pipeline accepts a result."""

from __future__ import annotations

from mprewrite.errors import MprewriteError
from mprewrite.options import Options
from mprewrite.report import VERDICTS, Report
from mprewrite.wording import first_few


class GateError(MprewriteError):
    """The result falls short of what the options require, so nothing was written. `report` describes it."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


def enforce_gates(report: Report, options: Options) -> None:
    """Raise GateError if the report falls short of a gate."""
    if unmet := unmet_gates(report, options):
        raise GateError(f"{' '.join(unmet)} Nothing was written.", report)


def unmet_gates(report: Report, options: Options) -> list[str]:
    """Return a sentence or two on each gate that the report falls short of."""
    unmet = []
    if options.require and VERDICTS.index(report.verdict) < VERDICTS.index(options.require):
        unmet.append(
            f"--require {options.require} is not met. The result is {report.verdict}: {report.verdict_detail}."
        )
    elif options.require and (weaker := report.weaker_than(options.require)):
        listed = first_few([f"{name} is {'only ' if own == 'probed' else ''}{own}" for name, own in weaker.items()], 5)
        cure = "Give samples for each signature, or name the one that you use with --signature"
        unmet.append(f"--require {options.require} is not met: {listed}. {cure}.")
    if options.min_half_share is not None and report.half_work_share < options.min_half_share:
        share = f"{report.half_work_share:.4g} of the work is in half"
        unmet.append(f"--min-half-share {options.min_half_share:g} is not met: {share}.")
    if options.min_speedup is not None and (report.speedup or 0) < options.min_speedup:
        speed = f"the result is {report.speedup or 0:g} times as fast as the input on this machine"
        unmet.append(f"--min-speedup {options.min_speedup:g} is not met: {speed}.")
    return unmet
