"""Opening a text file of samples."""

from __future__ import annotations

import gzip
import io
import json
import re
from pathlib import Path

from mprewrite.errors import UsageError

_UNDECODED = re.compile("[\udc80-\udcff]")


def open_text(file: Path) -> io.TextIOWrapper:
    """Open a Unicode file, gzipped or not. Bytes that are no Unicode matter only where `checked_text` meets them."""
    stream = gzip.GzipFile(file) if file.suffix.lower() == ".gz" else file.open("rb")
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape", newline="")


def is_undecoded(text: str) -> bool:
    return _UNDECODED.search(text) is not None


def checked_text(text: str, place: str) -> str:
    """Return the text. Raise UsageError if its file has an older encoding, of which no file says which it is."""
    if is_undecoded(text):
        raise UsageError(f"{place} is not UTF-8 text. Save the file as UTF-8.")
    return text
