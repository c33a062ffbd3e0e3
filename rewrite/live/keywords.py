"""Apply the user's keywords of tf.function to the two tf.functions behind a live one: the float32 and the mixed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import tensorflow as tf

from mprewrite.errors import UsageError

_FOR_PYTHON_CODE = ("autograph", "experimental_autograph_options")
_FOR_THE_RESULT = ("experimental_implements", "experimental_attributes")


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Raise UsageError for a keyword that tf.function lacks."""
    known = inspect.signature(tf.function).parameters
    if unknown := [name for name in keywords if name not in known]:
        cure = "Give tf.function's keywords, and mprewrite's own as options=mprewrite.Options(...)."
        raise UsageError(f"mprewrite.function has no keyword {unknown[0]}. {cure}")


class Float32Functions:
    """The user's function as the tf.functions whose traces are rewritten."""

    def __init__(self, fn: Any, keywords: Mapping[str, Any]) -> None:
        self._fn, self._keywords = fn, keywords

    @cached_property
    def plain(self) -> Any:
        if isinstance(self._fn, tf.types.experimental.PolymorphicFunction) and not self._keywords:
            return self._fn
        # With jit_compile, too: the passes avoid what XLA gets wrong.
        return tf.function(self._fn, **{k: v for k, v in self._keywords.items() if k not in _FOR_THE_RESULT})

    @cached_property
    def in_replicas(self) -> Any:
        """The function that takes a strategy, args and kwargs, and makes the call in all replicas."""
        # Replicas cannot merge their gradients from within a tf.function, so only these keywords are worth one.
        needs_function = self._keywords.get("jit_compile") or self._keywords.get("input_signature") is not None
        step = self.plain if needs_function else self._fn
        keywords = {name: value for name, value in self._keywords.items() if name in _FOR_PYTHON_CODE}
        return tf.function(lambda strategy, args, kwargs: strategy.run(step, args, kwargs), **keywords)

    def around(self, trace: Callable[[tuple[Any, ...], dict[str, Any]], Any], is_for_replicas: bool) -> Any:
        """Return a tf.function that is called like `plain`, or like `in_replicas`, and whose body is `trace`."""

        def mixed(*args: Any, **kwargs: Any) -> Any:
            return trace(args, kwargs)

        mixed.__name__ = self.plain.name
        # TensorFlow warns of frequent traces of one code object, and would count all live functions together.
        mixed.__code__ = mixed.__code__.replace(co_name=f"{mixed.__name__}_{id(self):x}")
        keywords: dict[str, Any] = {}
        if not is_for_replicas:
            keywords = {**self._keywords, "input_signature": self.plain.input_signature}
            with suppress(ValueError):  # A built-in has none.
                vars(mixed)["__signature__"] = inspect.signature(self._fn, follow_wrapped=False)
        keywords |= {"autograph": False, "reduce_retracing": getattr(self.plain, "_reduce_retracing", False)}
        return tf.function(mixed, **keywords)
