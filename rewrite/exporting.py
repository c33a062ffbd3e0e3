"""--onnx: export the model as it was written, and check the translation against TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.analysis.training import Training
from mprewrite.attempts import Attempts
from mprewrite.formats.locating import locate
from mprewrite.formats.onnx.assembling import write_onnx
from mprewrite.formats.onnx.errors import refusal, unknown_rank
from mprewrite.formats.onnx.freezing import freeze
from mprewrite.formats.reading import read_model
from mprewrite.ir.builder import Builder
from mprewrite.ir.dtypes import BFLOAT16, Array
from mprewrite.ir.model import Model
from mprewrite.options import Options
from mprewrite.passes.selection import apply_selection
from mprewrite.report import Finding
from mprewrite.runtime import metrics
from mprewrite.runtime.jobs import Batch
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import SAMPLE_SECONDS, Trial, Trials
from mprewrite.runtime.worker import CannotRun, Worker

ONNX_FILE = "model.onnx"
_STAGE = "onnx"
# onnxruntime computes in float32 where TensorFlow rounds, so the two differ by half's own error.
_ALLOWED_ON_SAMPLES, _ALLOWED_ON_PROBES = 0.02, 0.1


def export_onnx(
    written: Path, attempts: Attempts, samples: list[Batch], worker: Worker, errors: Mapping[str, float]
) -> list[Finding]:
    """`errors` are those of the TensorFlow output against float32."""
    folder, options, endpoints = written.parent, attempts.options, attempts.endpoints()
    model = read_model(locate(written))
    apply_selection(model, replace(options, keep_float32=(), force_half=()))
    trials = Trials(worker, folder, Training(model), endpoints, samples)
    sampled = {trial.endpoint for trial in trials.trials if trial.is_sample}
    serving = [endpoint for endpoint in endpoints if endpoint.outputs and not endpoint.updated]
    if not serving:
        raise refusal("it has no inference signature; name one with --signature, or tensors with --input and --output")
    endpoint = min(serving, key=lambda endpoint: endpoint not in sampled)
    own = [trial for trial in trials.trials if trial.endpoint is endpoint]
    guessed = {name: array.ndim for trial in own for name, array in trial.batch.items() if array.ndim}
    trials.trials = own if options.verify else []
    try:
        expected = trials.run_reference(model)
    except CannotRun as obstacle:
        expected, trials.skipped[endpoint.name] = {}, str(obstacle)
    nodes = endpoint.nodes(model.programs[endpoint.program])
    is_bfloat16 = any(value.dtype == BFLOAT16 for node in nodes for value in node.outputs)
    if any("Random" in node.op for node in nodes):
        trials.skipped.setdefault(endpoint.name, "it draws random numbers")
    own_errors = [errors.get(f"{endpoint.name}/{name}", 0.0) for name in endpoint.outputs]
    if endpoint not in sampled and max(own_errors) > _ALLOWED_ON_PROBES:
        trials.skipped.setdefault(endpoint.name, "half's own error on made-up inputs would hide any other")
    ranks = guessed | {name: array.ndim for trial in expected for name, array in trial.batch.items()}
    _write(model, _with_ranks(endpoint, ranks), trials, expected, folder / ONNX_FILE, options, worker)
    findings = [Finding(_STAGE, "exported", ONNX_FILE, f"holds {endpoint.name} at opset {options.opset}")]
    for name in [name for name, given in endpoint.inputs.items() if given.shape is None and endpoint not in sampled]:
        detail = f"takes {name} with rank {ranks[name]}, a guess, as the model states none; --samples settles it"
        findings.append(Finding(_STAGE, "warning", ONNX_FILE, detail))
    if any(node.name in trials.drawn[endpoint.program] for node in nodes):
        detail = "holds freshly initialized variables, because the model stores no values for them"
        findings.append(Finding(_STAGE, "warning", ONNX_FILE, detail))
    if options.verify:
        batches = [trial.batch for trial in expected]
        results = _call(worker, "run_onnx", str(folder / ONNX_FILE), batches, is_bfloat16)
        if reason := trials.skipped.get(endpoint.name):
            kind, detail = "warning", f"loads, but was not compared with TensorFlow: {reason}"
        else:
            kind, detail = "checked", f"runs, and differs from TensorFlow by {_check(expected, results, options):.2g}"
        findings.append(Finding(_STAGE, kind, ONNX_FILE, detail))
    return findings


def _call(worker: Worker, function: str, *arguments: Any) -> Any:
    try:
        return worker.call(SAMPLE_SECONDS, _in_worker, function, *arguments)
    except CannotRun as reason:
        raise refusal(str(reason)) from None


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


def _write(
    model: Model,
    endpoint: Endpoint,
    trials: Trials,
    expected: dict[Trial, Outcome],
    file: Path,
    options: Options,
    worker: Worker,
) -> None:
    tables = _tables(model, endpoint, trials)
    frozen = freeze(model, endpoint, trials.drawn[endpoint.program])
    names = frozen.inputs | {tensor: _output_name(name, endpoint) for tensor, name in frozen.outputs.items()}
    content = _call(worker, "translate", frozen.graph, [*frozen.inputs, *frozen.weights], names, options.opset, tables)
    ranks = {
        _output_name(name, endpoint): array.ndim for run in expected.values() for name, array in run.outputs.items()
    }
    write_onnx(content, frozen.weights, ranks, file)


def _output_name(name: str, endpoint: Endpoint) -> str:
    """ONNX has one namespace for inputs and outputs."""
    return f"{name}_output" if name in endpoint.inputs else name


def _tables(model: Model, endpoint: Endpoint, trials: Trials) -> dict[bytes, tuple[Array, Array]]:
    """A lookup table's content exists only once its initializer has run."""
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


def _check(expected: dict[Trial, Outcome], results: list[Batch], options: Options) -> float:
    worst = 0.0
    for (trial, outcome), result in zip(expected.items(), results, strict=True):
        allowed = max(_ALLOWED_ON_SAMPLES if trial.is_sample else _ALLOWED_ON_PROBES, 2 * options.tolerance)
        for name, array in outcome.outputs.items():
            other = result[_output_name(name, trial.endpoint)]
            other = np.char.encode(other.astype(str)).astype(object) if array.dtype == object else other
            if (error := metrics.error(array, other)) > allowed:
                raise refusal(f"its output {name} differs from TensorFlow's by {error:.2g}")
            worst = max(worst, error)
    return worst
