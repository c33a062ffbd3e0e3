"""The errors that a caller can act on."""

from __future__ import annotations


class MprewriteError(Exception):
    """A request that cannot be met. The message names the cause and the cure."""


class UsageError(MprewriteError):
    """An option, a path or a sample is wrong."""


class ModelError(MprewriteError):
    """The model is damaged, or cannot be converted as asked."""
