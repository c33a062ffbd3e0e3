"""Convert a model in several ways, time them, and keep the fastest that holds."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace

from mprewrite.analysis.compiled import compiled_functions
from mprewrite.analysis.work import Work
from mprewrite.driver.converting import Conversion, convert
from mprewrite.driver.tuning.forms import compilations_to_try, forms_to_try, is_outdone
from mprewrite.driver.tuning.racing import has_many_shapes, race, timed_trials
from mprewrite.errors import ModelError, RunFailed
from mprewrite.flags import as_flags
from mprewrite.gates import unmet_gates
from mprewrite.inputs.samples.matching import Samples
from mprewrite.ir.model import Model
from mprewrite.judging.judge import allowances
from mprewrite.options import Options, freezes
from mprewrite.passes.context import Context
from mprewrite.passes.freezing.freeze import freeze
from mprewrite.passes.pipeline import Announce
from mprewrite.passes.xla.compiling import compile_with_xla
from mprewrite.report import VERDICTS, Finding, Report, TunedForm
from mprewrite.runtime.machine import Machine

_STAGE = "tune"
_NOISE = 1.02  # Within this of the fastest, the plainer form wins.
_ABOVE_TOLERANCE, _FAILED = "above tolerance", "failed"


@dataclass
class _Entry:
    """One row of the table, with its result if it has one. Only one with a conversion may be chosen."""

    row: TunedForm
    result: Context | None = None
    conversion: Conversion | None = None
    is_checked: bool = True


class Tuner:
    """Runs --tune on one model."""

    def __init__(self, source: Model, options: Options, machine: Machine, samples: Samples, announce: Announce) -> None:
        self._source, self._options, self._machine = source, options, machine
        self._samples, self._announce = samples, announce
        self._entries: list[_Entry] = []
        self._findings: list[Finding] = []

    def best(self) -> Conversion:
        """Return the finished conversion to write. Its report has the table."""
        first = self._convert_all()
        self._announce("time the candidates")
        timed = [entry for entry in self._entries if entry.result]
        given, times = race(first, [entry.result for entry in timed if entry.result], self._machine)
        for entry, milliseconds in zip(timed, times, strict=True):
            if isinstance(milliseconds, RunFailed):
                self._reject(entry, str(milliseconds))
            else:
                entry.row = replace(entry.row, milliseconds=milliseconds)
        chosen = self._choose()
        assert chosen.conversion and chosen.row.milliseconds
        chosen.row, report = replace(chosen.row, chosen=True), chosen.conversion.result.report
        report.candidates = [entry.row for entry in self._entries]
        report.speedup = round(given / (chosen.row.milliseconds or given), 3)
        report.findings += [*self._findings, *self._caveats(first, report)]
        return chosen.conversion

    def _convert_all(self) -> Conversion:
        """Enter every form, and return the first conversion that could be run. Raise an error if no form converts."""
        first, errors = None, list[ModelError]()
        for options in forms_to_try(self._options, self._machine):
            if first and is_outdone(options, self._source, [entry.row for entry in self._eligible()]):
                continue
            try:
                earlier = first.verifier if first else None
                conversion = convert(self._source, options, self._machine, self._samples, self._announce, earlier)
            except ModelError as error:
                errors.append(error)
                self._entries.append(_Entry(TunedForm(as_flags(options), _FAILED)))
                self._reject(self._entries[-1], str(error))
                continue
            if first is None or not first.result.report.device:  # Channels-first float32 may lack a kernel here.
                first = conversion
            is_idle = freezes(options) and freeze.name not in conversion.result.edited_by
            if conversion is first or not (is_idle and options.dtype == "float32"):
                self._enter(conversion)
        if first is None:
            raise errors[0]
        return first

    def _enter(self, conversion: Conversion) -> None:
        assert conversion.verifier is not None
        options, is_compiled = conversion.options, bool(compiled_functions(self._source.nodes()))
        is_ragged = has_many_shapes(conversion.verifier.trials)
        for xla in compilations_to_try(options, self._options, is_compiled, is_ragged):
            finished = conversion.with_xla(xla)
            finished.finish(self._announce)
            is_recompiled = compile_with_xla.name in finished.result.edited_by
            if is_recompiled or xla == options.xla:
                self._entries.append(_Entry(_row(finished), finished.result, finished, not is_recompiled))
        if (missed := conversion.unsearched) and (looser := allowances(missed.faults)):
            tight = replace(options, tolerance=Options.tolerance) if "--tolerance" in looser else options
            flags, missed.context.report.changed = [*as_flags(tight), *shlex.split(looser)], True
            row = TunedForm(flags, _ABOVE_TOLERANCE, _largest(missed.errors), _half_share(missed.context))
            self._entries.append(_Entry(row, missed.context))

    def _choose(self) -> _Entry:
        """Return the fastest entry that holds. Compiled ones are checked only now, and only if they would win."""
        for entry in sorted((each for each in self._entries if not each.is_checked), key=_time):
            if entry.conversion and all(_NOISE * _time(entry) < _time(other) for other in self._eligible()):
                self._check(entry, entry.conversion)
            elif entry.conversion:
                entry.row, entry.conversion = replace(entry.row, verdict=VERDICTS[0], error=None), None
        if not (eligible := self._eligible()):
            raise ModelError(f"No form of the model holds: {self._findings[0].detail}")
        fastest = [entry for entry in eligible if _time(entry) <= _NOISE * min(map(_time, eligible))]
        return min(fastest, key=lambda entry: (entry.row.half_work_share > 0, len(entry.row.flags)))

    def _eligible(self) -> list[_Entry]:
        """Return the entries that hold: those that meet the gates and have the best verdict, if there are any."""

        def standing(entry: _Entry) -> tuple[bool, int]:
            assert entry.result is not None
            report = entry.result.report
            return not unmet_gates(report, replace(self._options, min_speedup=None)), VERDICTS.index(report.verdict)

        checked = [entry for entry in self._entries if entry.conversion and entry.is_checked]
        return [entry for entry in checked if standing(entry) == max(map(standing, checked))]

    def _check(self, entry: _Entry, conversion: Conversion) -> None:
        try:
            conversion.check_compilation()
        except ModelError as error:
            self._reject(entry, str(error).removeprefix("The result was not written, because ").partition(". Drop")[0])
        else:
            entry.row, entry.is_checked = replace(_row(conversion), milliseconds=entry.row.milliseconds), True

    def _reject(self, entry: _Entry, reason: str) -> None:
        entry.row, entry.conversion = replace(entry.row, verdict=_FAILED, error=None), None
        self._findings.append(Finding(_STAGE, "rejected", shlex.join(entry.row.flags), f"was rejected: {reason}"))

    def _caveats(self, first: Conversion, report: Report) -> list[Finding]:
        assert first.verifier is not None
        trials, options, found = first.verifier.trials, self._options, []
        if not any(trial.is_sample for trial in timed_trials(trials)):
            found.append(("warning", "the times", "are for a made-up batch; pass --samples of the size you serve"))
        if (report.speedup or 1) < 1 / _NOISE:
            found.append(("warning", "the result", "is slower than the input here; leave more flags open to --tune"))
        if options.dtype is None and not self._machine.fast_halves:
            found.append(("untried", "half", "was not tried, as TensorFlow has no fast kernels for it on this device"))
        if options.xla is None and has_many_shapes(trials):
            found.append(("untried", "--xla", "was not tried, as it would compile each of the samples' shapes anew"))
        return [Finding(_STAGE, *each) for each in found]


def _time(entry: _Entry) -> float:
    return entry.row.milliseconds or float("inf")


def _row(conversion: Conversion) -> TunedForm:
    report = conversion.result.report
    return TunedForm(as_flags(conversion.options), report.verdict, _largest(report.errors), report.half_work_share)


def _largest(errors: dict[str, float]) -> float | None:
    return max(errors.values(), default=None)


def _half_share(result: Context) -> float:
    return Work(result.analyses.flow).half_share()
