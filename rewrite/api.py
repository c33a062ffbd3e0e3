"""The public functions. TensorFlow is imported only once the arguments have been checked."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from mprewrite.formats.locating import locate
from mprewrite.formats.staging import check_destination
from mprewrite.options import Options, PathLike
from mprewrite.report import Report
from mprewrite.results import Comparison, Description, Timing
from mprewrite.runtime.worker import Worker

Proto = TypeVar("Proto")
Progress = Callable[[str], None]


@contextmanager
def _working(runs_models: bool) -> Iterator[Worker]:
    """Python's collector would walk the whole IR again and again as it grows, and find nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        with Worker() as worker:
            if runs_models:
                worker.start()
            yield worker
    finally:
        gc.set_threshold(*thresholds)


def rewrite(
    model: PathLike, out_dir: PathLike, options: Options | None = None, *, progress: Progress | None = None
) -> Report:
    """Write a mixed-precision copy of `model` to `out_dir`. `progress` gets the name of each stage as it starts."""
    options = options or Options()
    source = locate(Path(model))
    files = [Path(given) for given in (options.samples, options.loss_scale) if isinstance(given, str | os.PathLike)]
    check_destination(Path(out_dir), source, options.overwrite or options.dry_run, files)
    with _working(options.verify or options.onnx) as worker:
        from mprewrite.conversion import convert_files

        return convert_files(source, Path(out_dir), options, worker, progress or (lambda stage: None))


def rewrite_graph(graph: Proto, options: Options | None = None) -> tuple[Proto, Report]:
    """Return a mixed-precision copy of a GraphDef or MetaGraphDef. Its variables keep their dtypes."""
    options = options or Options()
    with _working(options.verify) as worker:
        from mprewrite.conversion import convert_proto

        return convert_proto(graph, options, worker, lambda stage: None)


def inspect(model: PathLike) -> Description:
    """Describe a model's signatures, variables and dtypes, and whether it trains."""
    source = locate(Path(model))
    with _working(runs_models=False):
        from mprewrite.inspection import describe_model

        return describe_model(source)


def compare(first: PathLike, second: PathLike, options: Options | None = None) -> Comparison:
    """Run both models on the same inputs. Of `options`, samples, tolerance, signature, inputs and outputs apply."""
    sources = locate(Path(first)), locate(Path(second))
    with _working(runs_models=True) as worker:
        from mprewrite.comparison import Pair

        return Pair(*sources, options or Options(), worker).compare()


def bench(first: PathLike, second: PathLike, options: Options | None = None, *, runs: int = 30) -> Timing:
    """Time both models in alternation, after warm-up. Of `options`, samples, signature, inputs and outputs apply."""
    sources = locate(Path(first)), locate(Path(second))
    with _working(runs_models=True) as worker:
        from mprewrite.comparison import Pair

        return Pair(*sources, options or Options(), worker).bench(runs)
