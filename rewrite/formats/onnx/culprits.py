"""Finding the ops on which tf2onnx fails."""

from __future__ import annotations

import logging
import re
from typing import Any

from tf2onnx.handler import tf_op

from mprewrite.errors import ModelError
from mprewrite.formats.onnx.cures import cure_for_ops
from mprewrite.formats.onnx.errors import labelled, one_line, refusal

_NAMED = re.compile(r"(?:[Nn]ode|[Oo]p|registered) ['\"]?([\w./-]+)")
_CONTROL_FLOW = ("If", "StatelessIf", "While", "StatelessWhile", "TensorList")


class Culprits(logging.Handler):
    """Collects from tf2onnx's log the ops that it cannot convert, which it would otherwise leave in the model."""

    def __init__(self, nodes: list[Any]) -> None:
        super().__init__(logging.ERROR)
        self._ops_by_name: dict[str, str] = {node.name: node.op for node in nodes}
        self.logged: dict[str, str] = {}  # One node's name for each op.

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith(("Tensorflow op", "Failed to convert node")) and isinstance(record.args, tuple):
            name = str(record.args[0])
            self.logged.setdefault(self._ops_by_name.get(name, str(record.args[1])[:40]), name)

    def refusal(self, error: Exception | None = None) -> ModelError:
        """Return the refusal for the logged ops or, if tf2onnx raised without logging any, for the likely ones."""
        culprits = self.logged or self._suspects(str(error))
        listed = ", ".join(labelled(op, name) for op, name in culprits.items())
        cause = f"tf2onnx fails on {listed}: {one_line(error)}" if error else f"there is no ONNX form for {listed}"
        return refusal(cause, cure_for_ops(culprits))

    def _suspects(self, message: str) -> dict[str, str]:
        """The ops that the message names; or else those without a rule; or else the loops and branches; or else all."""
        examples = {op: name for name, op in reversed(self._ops_by_name.items())}
        words = _NAMED.findall(message)
        named = {self._ops_by_name[word]: word for word in words if word in self._ops_by_name}
        named = named or {word: examples[word] for word in words if word in examples}
        known = {op for versions in tf_op.get_opsets().values() for rules in versions for op in rules}
        without_rule = {op: name for op, name in sorted(examples.items()) if op not in known}
        control_flow = {op: name for op, name in sorted(examples.items()) if op.startswith(_CONTROL_FLOW)}
        return named or without_rule or control_flow or {op: op for op in sorted(examples)}
