"""Samples that are image files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import BYTES, FLOATS, INTEGERS, STRING, Array, numpy_dtype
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
        self.files = files

    def pieces(self, wanted: Wanted) -> Iterator[Piece]:
        if wanted.lone_input is None:
            raise Misfit("holds images", "Images feed a model with one input; give an .npz file instead")
        name, given = wanted.lone_input
        if given.dtype == STRING:
            yield from (fit({name: [f.read_bytes()]}, wanted.endpoint, True, is_flat=True) for f in self.files)
            return
        axes = _axes(given.shape)
        if axes is None or given.dtype not in FLOATS | INTEGERS:
            raise Misfit("holds images", "Give an .npy file with the arrays that the model takes")
        if given.dtype in FLOATS and wanted.pixel_range is None:
            cure = "Give the values of black and of white, such as --pixel-range 0,1 or -1,1 or 0,255"
            raise UsageError(f"The input {name} takes floats, and no image says what range they have. {cure}.")
        sizes = dict(zip(axes, (given.shape or (-1,) * 3)[-len(axes) :], strict=True))
        for file in self.files:
            pixels, own_white = _decoded(file, sizes)
            black, white = wanted.pixel_range or (0, _WHITE if given.dtype in BYTES else own_white)
            pixels = black + pixels * ((white - black) / own_white)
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


def _decoded(file: Path, sizes: dict[str, int]) -> tuple[Array, int]:
    """Return an image upright, with the given height, width and channels where they are known, and its white."""
    mode = _MODES.get(sizes.get("c", 1), "RGB")
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        is_deep = image.mode.startswith("I")  # Converting such an image to 8 bits would clip it.
        if image.mode == "F" or (is_deep and np.asarray(image).max() > _WHITE_OF_16_BITS):
            raise ValueError("its pixels have no known range")
        image = Image.fromarray(np.asarray(image, np.float32)) if is_deep else image.convert(mode)
        size = [stated if stated > 0 else own for stated, own in zip((sizes["w"], sizes["h"]), image.size, strict=True)]
        pixels = np.atleast_3d(np.asarray(image.resize((size[0], size[1]), Image.Resampling.BILINEAR)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {file}: {error}. Remove it, or save it again.") from error
    if not is_deep:
        return pixels, _WHITE
    opaque = np.full_like(pixels, _WHITE_OF_16_BITS)
    return np.dstack([pixels, pixels, pixels, opaque][: len(mode)]), _WHITE_OF_16_BITS
