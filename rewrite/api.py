"""The public functions. TensorFlow is imported only once the arguments have been checked."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from mprewrite.errors import UsageError
from mprewrite.formats.destination import check_destination
from mprewrite.formats.locating import Kind, Source, locate
from mprewrite.frontends.opening import open_model
from mprewrite.garbage import RARE_COLLECTION
from mprewrite.live.keras_steps import drop_keras_trace
from mprewrite.options import Options, PathLike, check_live_options
from mprewrite.report import Report
from mprewrite.results import Comparison, Description, Timing
from mprewrite.runtime.worker import SHARED_WORKER, Worker

if TYPE_CHECKING:
    from mprewrite.driver.comparison import ModelPair
    from mprewrite.live.function import MixedFunction

Proto = TypeVar("Proto")
Progress = Callable[[str], None]
GivenModel = PathLike | object  # A path, a Keras model or a tf.Module.


@contextmanager
def _working(runs_models: bool) -> Iterator[Worker]:
    """Yield a worker, with garbage collection slowed meanwhile. It starts at once if a model will be run."""
    shared = SHARED_WORKER.get()
    with RARE_COLLECTION, nullcontext(shared) if shared else Worker() as worker:
        if runs_models:
            worker.start()
        yield worker


def _located(model: GivenModel) -> Source | object:
    """Return the files that a path stands for, or a live object as it is."""
    return locate(Path(model)) if isinstance(model, str | os.PathLike) else model


def _is_keras_file(given: Source | object) -> bool:
    return isinstance(given, Source) and given.kind is Kind.KERAS


def rewrite(
    model: GivenModel,
    out_dir: PathLike | None = None,
    options: Options | None = None,
    *,
    progress: Progress | None = None,
) -> Report:
    """Write a mixed-precision copy of `model`, which is a path, a Keras model or a tf.Module, to `out_dir`.

    A dry run needs no `out_dir`. `progress` gets the name of each stage as it starts.
    """
    options, announce = options or Options(), progress or (lambda stage: None)
    given = _located(model)
    check_destination(out_dir, given if isinstance(given, Source) else None, options)
    with _working(options.verify or options.onnx or _is_keras_file(given)) as worker:
        from mprewrite.driver.conversion import convert_files

        with open_model(given, worker, announce) as opened:
            return convert_files(opened, None if out_dir is None else Path(out_dir), options, worker, announce)


def rewrite_graph(graph: Proto, options: Options | None = None) -> tuple[Proto, Report]:
    """Return a mixed-precision copy of a GraphDef or MetaGraphDef. Its variables keep their dtypes."""
    options = options or Options()
    with _working(options.verify) as worker:
        from mprewrite.driver.conversion import convert_proto

        return convert_proto(graph, options, worker)


@overload
def function(fn: Callable[..., Any], options: Options | None = None, **keywords: Any) -> MixedFunction: ...
@overload
def function(
    fn: None = None, options: Options | None = None, **keywords: Any
) -> Callable[[Callable[..., Any]], MixedFunction]: ...
def function(
    fn: Callable[..., Any] | None = None, options: Options | None = None, **keywords: Any
) -> Callable[..., Any]:
    """Return what `tf.function(fn, **keywords)` would, but in mixed precision, and with loss scaling if it trains.

    It runs on the caller's own variables, which stay as they are. Without `fn`, it returns a decorator.
    """
    options, func = options or Options(), keywords.pop("func", None)  # That is tf.function's name for `fn`.
    check_live_options(options)
    if fn is not None and func is not None:
        raise UsageError("The function is given twice, as fn and as func. Drop one of them.")
    if (fn := func if fn is None else fn) is None:
        return partial(function, options=options, **keywords)
    if not callable(fn):
        raise UsageError(f"fn is of type {type(fn).__name__}. Give a callable, and give any options as options=.")
    from mprewrite.live.function import MixedFunction
    from mprewrite.live.keras_files import join_models_of

    mixed = MixedFunction(fn, options, keywords)
    drop_keras_trace(fn)
    join_models_of(fn, mixed)
    return mixed


def inspect(model: GivenModel) -> Description:
    """Describe a model's signatures, variables and dtypes, and whether it trains."""
    given = _located(model)
    with _working(_is_keras_file(given)) as worker:
        from mprewrite.driver.inspection import describe_model

        with open_model(given, worker) as opened:
            return describe_model(opened)


@contextmanager
def _paired(first: GivenModel, second: GivenModel, options: Options | None, with_methods: bool) -> Iterator[ModelPair]:
    given = _located(first), _located(second)
    with _working(runs_models=True) as worker:
        from mprewrite.driver.comparison import ModelPair

        with open_model(given[0], worker) as one, open_model(given[1], worker) as other:
            yield ModelPair(one.source, other.source, options or Options(), worker, with_methods)


def compare(first: GivenModel, second: GivenModel, options: Options | None = None) -> Comparison:
    """Run both models on the same inputs, and judge their outputs and what their training steps write.

    One of them may be an .onnx file. Of `options`, those that `mprewrite compare` has flags for apply.
    """
    for model, other, is_onnx_first in ((first, second, False), (second, first, True)):
        if isinstance(other, str | os.PathLike) and Path(other).suffix.lower() == ".onnx" and not os.path.isdir(other):
            return _compare_with_onnx(model, Path(other), options or Options(), is_onnx_first)
    with _paired(first, second, options, with_methods=True) as pair:
        return pair.compare()


def _compare_with_onnx(model: GivenModel, file: Path, options: Options, is_onnx_first: bool) -> Comparison:
    if not os.path.exists(file):
        raise UsageError(f"{file} does not exist. Give the model.onnx that --onnx wrote.")
    given = _located(model)
    with _working(runs_models=True) as worker:
        from mprewrite.driver.onnx_comparison import compare_with_onnx

        with open_model(given, worker) as opened:
            return compare_with_onnx(opened.source, file, options, worker, is_onnx_first)


def bench(first: GivenModel, second: GivenModel, options: Options | None = None, *, runs: int = 30) -> Timing:
    """Time both models in alternation, after warm-up. Of `options`, those that `mprewrite bench` has apply."""
    with _paired(first, second, options, with_methods=False) as pair:
        return pair.bench(runs)
