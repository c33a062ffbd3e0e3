"""Samples that are image files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import FLOATS, INTEGERS, STRING, Array, numpy_dtype
from mprewrite.ir.graph import Shape
from mprewrite.runtime.samples.fitting import fit
from mprewrite.runtime.samples.parts import Misfit, Part, Piece, Wanted

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.
_WHITE, _WHITE_OF_16_BITS = 255, 65535


class Images(Part):
    """Image files for a model with one input: their bytes if that is a string, and else their pixels."""

    def __init__(self, name: str, files: list[Path]) -> None:
        super().__init__(name)
        self._files = files

    def pieces(self, wanted: Wanted) -> Iterator[Piece]:
        if wanted.lone_input is None:
            raise Misfit("holds images", "Images feed a model with one input; give an .npz file instead")
        name, given = wanted.lone_input
        if given.dtype == STRING:
            yield from (fit({name: [f.read_bytes()]}, wanted.endpoint, True, is_flat=True) for f in self._files)
            return
        axes = _axes(given.shape)
        if axes is None or given.dtype not in FLOATS | INTEGERS:
            raise Misfit("holds images", "Give an .npy file with the arrays that the model takes")
        if given.dtype in FLOATS and wanted.pixel_range is None:
            cure = "Give the values of black and of white, such as --pixel-range 0,1 or -1,1 or 0,255"
            raise UsageError(f"The input {name} takes floats, and no image says what range they have. {cure}.")
        sizes = dict(zip(axes, (given.shape or (-1,) * 3)[-len(axes) :], strict=True))
        for file in self._files:
            pixels = _scaled(_decoded(file, sizes), wanted.pixel_range or (0, _WHITE))
            pixels = pixels.astype(numpy_dtype(given.dtype)) if given.dtype in FLOATS else pixels.round()
            yield fit({name: np.einsum(f"hwc->{axes}", pixels)}, wanted.endpoint, is_example=True)


def _axes(shape: Shape | None) -> str | None:
    """Return the order of height, width and channels in one image of this input, or None if it takes no images."""
    if shape is None:
        return "hwc"
    if len(shape) not in (3, 4):
        return None
    if shape[-1] in _MODES:
        return "hwc"
    if len(shape) == 4 and shape[1] in _MODES:
        return "chw"
    if len(shape) == 4:
        return "hwc" if shape[-1] == -1 else None
    return "chw" if shape[0] == 3 else "hw"


def _decoded(file: Path, sizes: dict[str, int]) -> Array:
    """Return an image upright, with the given height, width and channels where they are known, from 0 to 255."""
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Converting would clip it.
            image = Image.fromarray((np.asarray(image) * (_WHITE / _WHITE_OF_16_BITS)).round().astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats of unknown range")
        image = image.convert(_MODES.get(sizes.get("c", 1), "RGB"))
        size = [stated if stated > 0 else own for stated, own in zip((sizes["w"], sizes["h"]), image.size, strict=True)]
        return np.atleast_3d(np.asarray(image.resize((size[0], size[1]), Image.Resampling.BILINEAR)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {file}: {error}. Remove it, or save it again.") from error


def _scaled(pixels: Array, ends: Sequence[float]) -> Array:
    black, white = ends
    return np.asarray(black + pixels * ((white - black) / _WHITE))
