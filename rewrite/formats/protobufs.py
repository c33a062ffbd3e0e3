"""Protobuf files, binary or text, within protobuf's limits."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError, EncodeError

from mprewrite.errors import ModelError
from mprewrite.formats.locating import GIVE_A_MODEL, GRAPH_SUFFIXES

MOST_BYTES = 2**31 - 1
_TEXT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(#|[a-z_]{4,}\s*[:{<])")


def is_text(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix == ".pbtxt" or bool(_TEXT_START.match(stream.read(256)))


def read(file: Path, message: Any) -> Any:
    """Parse a binary or text file into `message`, and return that."""
    kind = type(message).__name__
    if file.stat().st_size > MOST_BYTES:
        raise ModelError(f"{file} is over protobuf's 2 GiB limit. Export a SavedModel with its weights as variables.")
    try:
        if is_text(file):
            content = file.read_bytes()
            encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            text_format.Parse(content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n"), message)
            message.ParseFromString(message.SerializeToString())  # The binary parser limits nesting.
        else:
            message.ParseFromString(file.read_bytes())
    except (DecodeError, EncodeError, text_format.ParseError, UnicodeError, RecursionError) as error:
        if not file.name.endswith(GRAPH_SUFFIXES):  # Nothing says that it ever was a model.
            raise ModelError(
                f"{file} is in no format that mprewrite reads, unless it is a damaged {kind}. {GIVE_A_MODEL}"
            ) from error
        raise ModelError(
            f"{file} is not a whole {kind} ({str(error)[:120]}). It may be truncated; copy or export it again."
        ) from error
    return message


def serialize(message: Any) -> bytes:
    """Return the message's bytes, or raise ModelError above 2 GiB, which protobuf may write but cannot read."""
    too_large = ModelError(
        "The result is over protobuf's 2 GiB limit. Use --weights auto, or export the weights as variables."
    )
    try:
        content: bytes = message.SerializeToString(deterministic=True)
    except (EncodeError, ValueError) as error:
        raise too_large from error
    if len(content) > MOST_BYTES:
        raise too_large
    return content


def write(file: Path, message: Any, as_text: bool) -> None:
    content = serialize(message)
    file.write_bytes(text_format.MessageToBytes(message) if as_text else content)
