"""The public functions. TensorFlow is imported only once the arguments have been checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from mprewrite.errors import UsageError
from mprewrite.formats.destination import check_destination
from mprewrite.formats.locating import locate
from mprewrite.live.keras_steps import drop_keras_trace
from mprewrite.live.options import check_options
from mprewrite.options import Options, PathLike
from mprewrite.report import Report
from mprewrite.results import Comparison, Description, Timing
from mprewrite.runtime.garbage import RARE_COLLECTION
from mprewrite.runtime.worker import Worker

if TYPE_CHECKING:
    from mprewrite.live.function import MixedFunction

Proto = TypeVar("Proto")
Progress = Callable[[str], None]


@contextmanager
def _working(runs_models: bool) -> Iterator[Worker]:
    """Yield a worker, with garbage collection slowed meanwhile. It starts at once if a model will be run."""
    with RARE_COLLECTION, Worker() as worker:
        if runs_models:
            worker.start()
        yield worker


def rewrite(
    model: PathLike, out_dir: PathLike, options: Options | None = None, *, progress: Progress | None = None
) -> Report:
    """Write a mixed-precision copy of `model` to `out_dir`. `progress` gets the name of each stage as it starts."""
    options = options or Options()
    source = locate(Path(model))
    check_destination(out_dir, source, options)
    with _working(options.verify or options.onnx) as worker:
        from mprewrite.driver.conversion import convert_files

        return convert_files(source, Path(out_dir), options, worker, progress or (lambda stage: None))


def rewrite_graph(graph: Proto, options: Options | None = None) -> tuple[Proto, Report]:
    """Return a mixed-precision copy of a GraphDef or MetaGraphDef. Its variables keep their dtypes."""
    options = options or Options()
    with _working(options.verify) as worker:
        from mprewrite.driver.conversion import convert_proto

        return convert_proto(graph, options, worker, lambda stage: None)


@overload
def function(fn: Callable[..., Any], options: Options | None = None) -> MixedFunction: ...
@overload
def function(fn: None = None, options: Options | None = None) -> Callable[[Callable[..., Any]], MixedFunction]: ...
def function(fn: Callable[..., Any] | None = None, options: Options | None = None) -> Callable[..., Any]:
    """Return what `tf.function(fn)` would, but in mixed precision, and with loss scaling if it trains.

    It runs on the caller's own variables, which stay as they are. Without `fn`, it returns a decorator.
    """
    options = options or Options()
    check_options(options)
    if fn is None:
        return partial(function, options=options)
    if not callable(fn):
        raise UsageError(f"fn is of type {type(fn).__name__}. Give a callable, and give any options as options=.")
    from mprewrite.live.function import MixedFunction

    drop_keras_trace(fn)
    return MixedFunction(fn, options)


def inspect(model: PathLike) -> Description:
    """Describe a model's signatures, variables and dtypes, and whether it trains."""
    source = locate(Path(model))
    with _working(runs_models=False):
        from mprewrite.driver.inspection import describe_model

        return describe_model(source)


def compare(first: PathLike, second: PathLike, options: Options | None = None) -> Comparison:
    """Run both models on the same inputs, and judge their outputs and what their training steps write.

    Of `options`, samples, tolerance, metrics, signature, inputs and outputs apply.
    """
    sources = locate(Path(first)), locate(Path(second))
    with _working(runs_models=True) as worker:
        from mprewrite.driver.comparison import Pair

        return Pair(*sources, options or Options(), worker).compare()


def bench(first: PathLike, second: PathLike, options: Options | None = None, *, runs: int = 30) -> Timing:
    """Time both models in alternation, after warm-up. Of `options`, samples, signature, inputs and outputs apply."""
    sources = locate(Path(first)), locate(Path(second))
    with _working(runs_models=True) as worker:
        from mprewrite.driver.comparison import Pair

        return Pair(*sources, options or Options(), worker).bench(runs)
