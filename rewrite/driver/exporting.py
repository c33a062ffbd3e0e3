"""--onnx: export the model as it was written, and check the translation against TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import Endpoint
from mprewrite.driver.onnx_model import OnnxModel, output_name
from mprewrite.edit.builder import Builder
from mprewrite.formats.locating import ONNX_FILE, locate
from mprewrite.formats.onnx.assembling import write_onnx
from mprewrite.formats.onnx.cures import cure_for_rejection
from mprewrite.formats.onnx.errors import refusal, unknown_rank
from mprewrite.formats.onnx.freezing import freeze
from mprewrite.formats.onnx.fusing.editor import Export
from mprewrite.formats.reading import read_model
from mprewrite.ir.dtypes import Array
from mprewrite.ir.model import Model
from mprewrite.judging.judge import Results
from mprewrite.ops import is_random
from mprewrite.passes.compiler import Compiler
from mprewrite.passes.selection import apply_selection
from mprewrite.report import Finding
from mprewrite.runtime.observations import judge_endpoints, metrics_of
from mprewrite.runtime.samples.matching import Samples
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import SAMPLE_SECONDS, Trial, Trials
from mprewrite.runtime.worker import CannotRun, Worker

_STAGE = "onnx"
# onnxruntime computes in float32 where TensorFlow rounds, so the two differ by half's own error.
_ALLOWED_ON_SAMPLES, _ALLOWED_ON_PROBES = 0.02, 0.1


class OnnxExport:
    """Exports one serving endpoint of the written model to model.onnx beside it."""

    def __init__(self, written: Path, compiler: Compiler, samples: Samples, worker: Worker) -> None:
        self._file, self._options, self._worker = written.parent / ONNX_FILE, compiler.options, worker
        self._model = read_model(locate(written))
        apply_selection(self._model, replace(self._options, keep_float32=(), force_half=()))
        endpoints = compiler.endpoints
        self._trials = trials = Trials(
            worker, written.parent, Analyses(self._model).training, endpoints, samples, compiler.options.target
        )
        sampled = {trial.endpoint for trial in trials.trials if trial.is_sample}
        self._endpoint = endpoint = _serving_endpoint(endpoints, sampled)
        self._metrics = metrics_of(endpoints, self._options)
        self._is_sampled = endpoint in sampled
        trials.trials = [trial for trial in trials.trials if trial.endpoint is endpoint]
        self._nodes = endpoint.nodes(self._model.programs[endpoint.program])

    def run(self, errors: Mapping[str, float]) -> list[Finding]:
        """Write and check the file, and return findings. `errors` are the TensorFlow result's against float32."""
        guessed = {name: array.ndim for t in self._trials.trials for name, array in t.batch.items() if array.ndim}
        expected = self._run_tensorflow() if self._options.verify else {}
        ranks = guessed | {name: array.ndim for trial in expected for name, array in trial.batch.items()}
        self._write(_with_ranks(self._endpoint, ranks), expected)
        notes = [("exported", f"holds {self._endpoint.name} at opset {self._options.opset}")]
        notes += [("warning", detail) for detail in self._guesses(ranks)]
        if self._options.verify:
            notes.append(self._check(expected, errors))
        return [Finding(_STAGE, kind, ONNX_FILE, detail) for kind, detail in notes]

    def _run_tensorflow(self) -> dict[Trial, Outcome]:
        try:
            return self._trials.run_reference(self._model)
        except CannotRun as obstacle:
            self._trials.skipped[self._endpoint.name] = str(obstacle)
            return {}

    def _write(self, endpoint: Endpoint, expected: dict[Trial, Outcome]) -> None:
        main = self._model.programs[endpoint.program].main
        shapes = {name: value.shape for name, tensor in endpoint.outputs.items() if (value := main.find(tensor))}
        shapes |= {name: array.shape for run in expected.values() for name, array in run.outputs.items()}
        ranks = {output_name(name, endpoint): len(shape) for name, shape in shapes.items() if shape is not None}
        tables = _tables(self._model, endpoint, self._trials)
        frozen = freeze(self._model, endpoint, self._trials.drawn[endpoint.program])
        inputs = [*frozen.inputs, *frozen.weights]
        names = frozen.inputs | {tensor: output_name(name, endpoint) for tensor, name in frozen.outputs.items()}
        content = self._call("translate", frozen.graph, inputs, names, self._options.opset, tables)
        export = Export(self._options.opset, self._options.target == "gpu", frozen.weights)
        write_onnx(content, export, ranks, self._file)

    def _guesses(self, ranks: dict[str, int]) -> Iterator[str]:
        for name, given in self._endpoint.inputs.items():
            if given.shape is None and not self._is_sampled:
                yield f"takes {name} with rank {ranks[name]}, a guess, as the model states none; --samples settles it"
        if any(node.name in self._trials.drawn[self._endpoint.program] for node in self._nodes):
            yield "holds freshly initialized variables, because the model stores no values for them"

    def _check(self, expected: dict[Trial, Outcome], errors: Mapping[str, float]) -> tuple[str, str]:
        try:
            exported = OnnxModel(self._file, self._worker)
            results = [(trial, outcome, exported.run(trial)) for trial, outcome in expected.items()]
        except CannotRun as failure:
            raise refusal(f"the exported model does not run: {failure}", cure_for_rejection(str(failure))) from None
        if reason := self._obstacle_to_comparing(errors):
            return "warning", f"loads, but was not compared with TensorFlow: {reason}"
        return "checked", f"runs, and differs from TensorFlow by {self._difference(results):.2g}"

    def _difference(self, results: Sequence[tuple[Trial, Results, Results]]) -> float:
        allowed = max(_ALLOWED_ON_SAMPLES if self._is_sampled else _ALLOWED_ON_PROBES, 2 * self._options.tolerance)
        metrics = {key: metric for key, metric in self._metrics.items() if self._is_sampled or metric.kind == "ignore"}
        judged = judge_endpoints(results, lambda is_sample: allowed, metrics)
        judgements = [each for verdict in judged for each in verdict.outputs if not each.is_ignored]
        for judgement in judgements:
            if judgement.fault:
                cure = "Find the op by exporting earlier tensors with --output, or write it unchecked with --no-verify"
                raise refusal(f"its output differs from TensorFlow's: {judgement.label} {judgement.fault}", cure)
        return max((judgement.error for judgement in judgements), default=0.0)

    def _obstacle_to_comparing(self, errors: Mapping[str, float]) -> str:
        name = self._endpoint.name
        if name in self._trials.skipped:
            return self._trials.skipped[name]
        if any(is_random(node.op) for node in self._nodes):
            return "it draws random numbers"
        own_error = max(errors.get(f"{name}/{output}", 0.0) for output in self._endpoint.outputs)
        if not self._is_sampled and own_error > _ALLOWED_ON_PROBES:
            return "half's own error on made-up inputs would hide any other"
        return ""

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            return self._worker.call(SAMPLE_SECONDS, _in_worker, function, *arguments)
        except CannotRun as reason:
            raise refusal(str(reason)) from None


def _serving_endpoint(endpoints: list[Endpoint], sampled: set[Endpoint]) -> Endpoint:
    serving = [endpoint for endpoint in endpoints if endpoint.outputs and not endpoint.updated]
    if not serving:
        raise refusal("it has no inference signature; name one with --signature, or tensors with --input and --output")
    return min(serving, key=lambda endpoint: endpoint not in sampled)


def _in_worker(function: str, *arguments: Any) -> Any:
    from mprewrite.formats.onnx import translating  # Keeps tf2onnx out of the caller's process.

    return getattr(translating, function)(*arguments)


def _with_ranks(endpoint: Endpoint, ranks: dict[str, int]) -> Endpoint:
    inputs = dict(endpoint.inputs)
    for name in [name for name, given in inputs.items() if given.shape is None]:
        if name not in ranks:
            raise unknown_rank(name)
        inputs[name] = replace(inputs[name], shape=(-1,) * ranks[name])
    return replace(endpoint, inputs=inputs)


def _tables(model: Model, endpoint: Endpoint, trials: Trials) -> dict[bytes, tuple[Array, Array]]:
    """Return each lookup table's keys and values. They exist only once its initializer has run, so this runs it."""
    program = model.programs[endpoint.program]
    tables = [node for node in endpoint.nodes(program) if node.op == "HashTableV2" and node.graph is program.main]
    outputs: dict[str, str] = {}
    for table in tables:
        export = Builder(program.main).node(
            "LookupTableExportV2", table.output, Tkeys=table.type_of("key_dtype"), Tvalues=table.type_of("value_dtype")
        )
        outputs |= {f"{table.name}/{i}": value.name for i, value in enumerate(export.outputs)}
    if not tables:
        return {}
    reading = Trial(Endpoint(endpoint.program, "tables", {}, outputs), {}, is_sample=False)
    try:
        outcome = trials.run(model, trials=[reading])[reading]
    except CannotRun as reason:
        raise refusal(f"HashTableV2 ({tables[0].name}) cannot be filled: {reason}") from None
    if not isinstance(outcome, Outcome):
        raise refusal(f"HashTableV2 ({tables[0].name}) cannot be filled: {outcome}")
    content = {}
    for table in tables:
        keys, values = (outcome.outputs[f"{table.name}/{i}"] for i in (0, 1))
        order = np.argsort(keys)
        content[table.attr("shared_name").s] = keys[order], values[order]
    return content
