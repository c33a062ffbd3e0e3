"""The user's samples, and the stream of batches that they give each endpoint of a model."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mprewrite import ops
from mprewrite.analysis.endpoints import NAME_AN_ENDPOINT, Endpoint, Input
from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import STRING, dtype_name
from mprewrite.ir.model import Model
from mprewrite.ops.schema import Tag
from mprewrite.options import Options
from mprewrite.report import Finding
from mprewrite.runtime.jobs import Batch
from mprewrite.runtime.samples.batching import batches_of
from mprewrite.runtime.samples.finding import FORMS, files_below, part_in_file, parts_in_folder
from mprewrite.runtime.samples.images import Images
from mprewrite.runtime.samples.objects import parts_of_object
from mprewrite.runtime.samples.parts import Misfit, Part, Piece, Wanted, listing

_IMAGE_DECODERS = ops.tagged(Tag.IMAGE_DECODER)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the samples in {name}: {cause}. Check the file, or save it again.") from error


class Samples:
    """What `options.samples` names. Nothing is read from a file until a model's inputs are known."""

    def __init__(self, options: Options) -> None:
        self.options, given = options, options.samples
        self.kinds: list[Iterable[Part]] = []
        self.folder: Path | None = None
        self.files: list[Path] = []  # All that the folder holds.
        if isinstance(given, str | os.PathLike):
            if not os.path.lexists(given):
                raise UsageError(f"The samples {given} do not exist. Check the path that --samples gives.")
            with _reading(given):
                if os.path.isdir(given):
                    self.folder, self.files = Path(given), list(files_below(Path(given)))
                    self.kinds += parts_in_folder(self.folder, self.files)
                else:
                    self.kinds.append([part_in_file(Path(given))])
        elif given is not None:
            self.kinds.append(parts_of_object(given))


class Feeds:
    """The samples as one model's endpoints take them. Making one raises UsageError if they feed no endpoint."""

    def __init__(self, samples: Samples, model: Model, endpoints: list[Endpoint]) -> None:
        self._samples, self._endpoints = samples, endpoints
        stated = (name for program in model.programs for name in program.signatures())
        names = frozenset([*stated, *(endpoint.name for endpoint in endpoints)])
        self._wanted = {e: _wanted(e, names, model, samples.options) for e in endpoints if e.inputs and samples.kinds}
        self._parts: Iterable[Part] = []
        self.endpoints: set[Endpoint] = set()  # Those that get samples.
        kinds = samples.kinds
        if len(kinds) > 1 and any(wanted.decodes_images for wanted in self._wanted.values()):
            kinds = sorted(kinds, key=lambda parts: not isinstance(next(iter(parts)), Images))
        refusals = []
        for parts in kinds:
            try:
                self.endpoints, self._parts = self._fed_by(parts), parts
            except UsageError as refusal:
                refusals.append(str(refusal))
            else:
                return
        if refusals:
            raise UsageError(" ".join(refusals))

    @property
    def findings(self) -> list[Finding]:
        """What the user should know of how the samples were read."""
        found = [Finding("verify", "samples", Path(p.name).name, note) for p in self._parts for note in p.notes]
        images = [file for part in self._parts if isinstance(part, Images) for file in part.files]
        if self._samples.folder:
            read = {*images, *(Path(part.name) for part in self._parts)}
            if unread := [str(f.relative_to(self._samples.folder)) for f in self._samples.files if f not in read]:
                found.append(Finding("verify", "samples", "the samples", f"leave out {listing(unread)}"))
        if self._samples.options.pixel_range and self.endpoints and not images:
            detail = "applies to image files alone, so these samples were fed as they are"
            found.append(Finding("verify", "warning", "--pixel-range", detail))
        return found

    def batches(self, endpoint: Endpoint) -> Iterator[tuple[int, Batch]]:
        """Yield the endpoint's batches, always the same. Those with one number were cut from the same samples."""
        return batches_of(self._pieces(self._wanted[endpoint]), self._wanted[endpoint])

    def _pieces(self, wanted: Wanted) -> Iterator[tuple[int, Piece]]:
        for number, part in enumerate(self._parts):
            has_begun = False
            try:
                with _reading(part.name):
                    for piece in part.pieces(wanted):
                        has_begun = True
                        yield number, piece
            except Misfit as misfit:
                if has_begun:  # Otherwise the part is for another endpoint.
                    raise self._refusal(part, misfit) from None

    def _fed_by(self, parts: Iterable[Part]) -> set[Endpoint]:
        fed: set[Endpoint] = set()
        for part in parts:
            fitting, misfits = [], {}
            for endpoint, wanted in self._wanted.items():
                try:
                    with _reading(part.name):
                        fitting += [endpoint] if next(part.pieces(wanted), None) else []
                except Misfit as misfit:
                    misfits[endpoint] = misfit
            for endpoint, found in misfits.items():  # Another meta graph may have a signature of the same name.
                if found.is_addressed and endpoint.name not in {other.name for other in fitting}:
                    raise self._refusal(part, found)
            if not fitting:
                # One that says "has" got past the names, so it is about the endpoint that was meant.
                closest = min(misfits.values(), key=lambda misfit: not str(misfit).startswith("has"), default=None)
                raise self._refusal(part, closest or Misfit("holds no example"))
            try:
                part.check_all_used(fitting)
            except Misfit as misfit:
                raise self._refusal(part, misfit) from None
            fed.update(fitting)
        if not fed:
            raise UsageError(f"--samples holds no batch. Give {FORMS}; or, from Python, dicts of arrays or a dataset.")
        return fed

    def _refusal(self, part: Part, misfit: Misfit) -> UsageError:
        expected = "; ".join(f"{e.name} takes {_describe_inputs(e)}" for e in self._endpoints) or NAME_AN_ENDPOINT
        cure = f" {misfit.cure}." if misfit.cure else ""
        return UsageError(f"{part.name} {misfit}, which does not fit the model: {expected}.{cure}")


def _wanted(endpoint: Endpoint, names: frozenset[str], model: Model, options: Options) -> Wanted:
    takes_strings = any(given.dtype == STRING for given in endpoint.inputs.values())
    kinds = {node.op for node in endpoint.nodes(model.programs[endpoint.program])} if takes_strings else set()
    parses_examples = any(op.startswith("Parse") and "Example" in op for op in kinds)
    decodes_images = not kinds.isdisjoint(_IMAGE_DECODERS)
    return Wanted(endpoint, names, parses_examples, decodes_images, options.batch_size, options.pixel_range)


def _describe_inputs(endpoint: Endpoint) -> str:
    return ", ".join(f"{name} {_describe(given)}" for name, given in endpoint.inputs.items()) or "nothing"


def _describe(given: Input) -> str:
    sizes = "..." if given.shape is None else ", ".join("?" if size < 0 else str(size) for size in given.shape)
    return f"{dtype_name(given.dtype)}[{sizes}]"
