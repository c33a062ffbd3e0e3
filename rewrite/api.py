"""The public functions. TensorFlow is imported only once the arguments have been checked."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from mprewrite.formats.destination import check_destination
from mprewrite.formats.locating import locate
from mprewrite.options import Options, PathLike
from mprewrite.report import Report
from mprewrite.results import Comparison, Description, Timing
from mprewrite.runtime.worker import Worker

Proto = TypeVar("Proto")
Progress = Callable[[str], None]


class _RareCollection:
    """Makes Python's collector run rarely while any call is at work: it would walk the growing IR and find nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._theirs = self._ours = gc.get_threshold()

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._theirs = youngest, *older = gc.get_threshold()
                gc.set_threshold(max(youngest, 200_000) if youngest else 0, *older)
                self._ours = gc.get_threshold()
            self._calls += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls and gc.get_threshold() == self._ours:  # The caller may have set others meanwhile.
                gc.set_threshold(*self._theirs)


_RARE_COLLECTION = _RareCollection()


@contextmanager
def _working(runs_models: bool) -> Iterator[Worker]:
    """Yield a worker, with garbage collection slowed meanwhile. It starts at once if a model will be run."""
    with _RARE_COLLECTION, Worker() as worker:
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
