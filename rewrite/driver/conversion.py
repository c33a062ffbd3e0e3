"""Load, run the passes, verify, save."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from mprewrite.driver.converting import Conversion, convert
from mprewrite.driver.tuning.racing import race, refuse_absent_gpu
from mprewrite.driver.tuning.tuner import Tuner
from mprewrite.edit.methods import is_method_call
from mprewrite.errors import ModelError, UsageError
from mprewrite.formats.checkpoints import check_integrity
from mprewrite.formats.companions import WARM_UP, companions, strangers
from mprewrite.formats.locating import DUMP_FILE, HTML_REPORT, JSON_REPORT, Kind, locate
from mprewrite.formats.permissions import common_mode, narrow_modes
from mprewrite.formats.reading import model_of, read_model
from mprewrite.formats.staging import staged
from mprewrite.formats.writing import has_keras_layers, rename_checkpoint, write_model
from mprewrite.frontends.opening import Opened
from mprewrite.gates import enforce_gates
from mprewrite.inputs.samples.matching import Samples
from mprewrite.ir.model import Model
from mprewrite.ir.tensorflow_internals import GraphDef, MetaGraphDef
from mprewrite.ir.to_proto import to_meta_graph
from mprewrite.options import Options
from mprewrite.passes.default_dtype import with_own_dtype
from mprewrite.passes.pipeline import Announce
from mprewrite.report import Finding, Report
from mprewrite.reporting.html import to_html
from mprewrite.reporting.local_paths import remove_local_paths
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.worker import Worker
from mprewrite.sample_paths import sample_paths
from mprewrite.verification.written import WrittenCheck


def _convert(source: Model, options: Options, worker: Worker, samples: Samples, announce: Announce) -> Conversion:
    """Return the finished rewrite, timed if the options ask for that."""
    options = with_own_dtype(options, source)
    machine = Machine(worker, is_cpu_only=options.target == "cpu")
    if options.tune or options.min_speedup is not None:
        refuse_absent_gpu(options, machine)
    if options.tune:
        return Tuner(source, options, machine, samples, announce).best()
    conversion = convert(source, options, machine, samples, announce)
    conversion.finish(announce)
    conversion.check_compilation()
    report = conversion.result.report
    if options.min_speedup is not None:
        announce("time the result")
        given, (own,) = race(conversion, [conversion.result], machine)
        report.speedup = round(given / own, 3) if isinstance(own, float) else 0.0
    if report.device == "CPU" and report.half_work_share:
        report.advice = _advice_for_cpu(report.dtype, options, machine)
    return conversion


def _advice_for_cpu(dtype: str, options: Options, machine: Machine) -> str:
    """Return what to use instead, if the result is not the fast one for this machine's CPU."""
    cause = "float16 is for a GPU" if dtype == "float16" else "bfloat16 alone leaves a CPU's speed unused"
    if "bfloat16" not in machine.fast_halves:
        missing = "TensorFlow has no fast bfloat16 on this CPU; for this machine, use --tune."
        return f"{cause}, and {missing}" if dtype == "float16" else missing
    flags = "--dtype bfloat16" if options.target == "cpu" else "--target cpu"
    return "" if (options.target, dtype) == ("cpu", "bfloat16") else f"{cause}; for this CPU, use {flags} or --tune."


def convert_files(opened: Opened, out_dir: Path | None, options: Options, worker: Worker, announce: Announce) -> Report:
    """Rewrite a model on disk, write it to `out_dir` unless this is a dry run, and return the report."""
    samples = Samples(options)
    source = opened.source
    announce("read")
    conversion = _convert(read_model(source), options, worker, samples, announce)
    compiler, context = conversion.compiler, conversion.result
    model, report = context.model, context.report
    own_files = companions(source, model.asset_names(), list(map(Path, sample_paths(options.samples))))
    _describe_input(report, opened, own_files, model, options)
    if options.dry_run and model.checkpoint:
        check_integrity(model.checkpoint)
    _make_shippable(report, opened)
    enforce_gates(report, options)
    if options.dry_run or out_dir is None:
        return report
    last_check = WrittenCheck(context.analyses, source, conversion.replays, worker) if options.verify else None
    model_file = opened.name if source.kind is Kind.META_GRAPH else source.file.name
    has_own_folder = source.kind is Kind.SAVED_MODEL and not opened.is_copy
    folder_mode = common_mode([source.folder] if has_own_folder else [])
    with staged(out_dir, model_file, options.overwrite, folder_mode) as stage:
        announce("write")
        write_model(model, source, own_files, stage, report.changed)
        report.bytes_after = sum(file.stat().st_size for file in stage.rglob("*") if file.is_file())
        if last_check:
            announce("load the result")
            report.findings += last_check.run(locate(stage / source.file.name), compiler.source)
        if options.onnx:
            # Importing onnx takes time that most runs need not spend.
            from mprewrite.onnx.exporting import OnnxExport

            announce("export to ONNX")
            report.findings += OnnxExport(stage / source.file.name, compiler, samples, worker).run()
        if model_file != source.file.name:
            rename_checkpoint(stage / source.file.name, model_file)
        _make_shippable(report, opened, stage)
        for name, text in report.dumps.items():
            (stage / DUMP_FILE.format(name)).write_text(text, encoding="utf-8")
        (stage / JSON_REPORT).write_text(report.to_json(), encoding="utf-8")
        (stage / HTML_REPORT).write_text(to_html(report, model), encoding="utf-8")
        narrow_modes(stage, source.folder, common_mode((opened.given or source).files()))
    return report


def _describe_input(report: Report, opened: Opened, own_files: list[Path], model: Model, options: Options) -> None:
    """Tell the report what the user gave, and what becomes of the files beside its graph."""
    source = opened.source
    report.source, report.source_format, report.bytes_before = opened.name, opened.format, opened.size
    report.findings = [*opened.findings, *report.findings]
    report.decisions = [each for each in report.decisions if not is_method_call(each.node)]
    report.ranges = [each for each in report.ranges if not is_method_call(each.node)]
    if report.changed and has_keras_layers(model, source):
        detail = "refuses the result, as it would rebuild the layers in float32; use tf.saved_model.load or TFSMLayer"
        report.findings.append(Finding("write", "keras", "Keras 2 load_model", detail))
    if options.samples is None and source.folder / WARM_UP in own_files:
        detail = "in the model's folder holds real requests; give that file as --samples to verify on them"
        report.findings.append(Finding("verify", "samples", WARM_UP, detail))
    report.left_out = strangers(source, own_files)


def _make_shippable(report: Report, opened: Opened, *folders: Path) -> None:
    """Take this machine's paths out of the report."""
    report.verdict_detail = opened.in_own_words(report.verdict_detail)
    report.findings = [replace(each, detail=opened.in_own_words(each.detail)) for each in report.findings]
    remove_local_paths(report, [opened.source.folder, (opened.given or opened.source).folder, *folders])


def convert_proto(proto: Any, options: Options, worker: Worker) -> tuple[Any, Report]:
    """Return a rewritten copy of a GraphDef or MetaGraphDef, and the report."""
    if not isinstance(proto, GraphDef | MetaGraphDef):
        raise UsageError(f"Cannot rewrite a {type(proto).__name__} in memory. Give a GraphDef or a MetaGraphDef.")
    if options.onnx:
        raise UsageError("ONNX export writes a file. Use mprewrite.rewrite, which takes a folder.")
    is_bare = isinstance(proto, GraphDef)
    if not (proto if is_bare else proto.graph_def).node:
        raise ModelError("The graph has no nodes. Give one that holds a model.")
    meta = MetaGraphDef()
    (meta.graph_def if is_bare else meta).CopyFrom(proto)
    model = model_of([meta])
    for variable in model.variables:
        variable.fixed_because = "its checkpoint is not part of an in-memory rewrite"
    context = _convert(model, options, worker, Samples(options), lambda stage: None).result
    meta = to_meta_graph(context.model.programs[0])
    result, report = meta.graph_def if is_bare else meta, context.report
    report.source_format = "GraphDef" if is_bare else "MetaGraph"
    report.bytes_before, report.bytes_after = proto.ByteSize(), result.ByteSize()
    remove_local_paths(report, [])
    enforce_gates(report, options)
    return result, report
