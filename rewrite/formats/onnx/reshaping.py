"""tf2onnx's rule for merging neighbouring ops, stopped where two reshapes are not the same as one."""

from __future__ import annotations

from typing import Any

from tf2onnx.optimizer import back_to_back_optimizer

_merge_reshapes = back_to_back_optimizer._func_map["Reshape",]


def keep_reshapes_that_lend_sizes() -> None:
    """A 0 in a reshape's target copies a size of its input, so the reshape that made that input must stay."""
    back_to_back_optimizer._func_map["Reshape",] = _merge_unless_copied


def _merge_unless_copied(graph: Any, first: Any, readers: list[Any]) -> Any:
    return [] if any(_has_zero(reader.inputs[1]) for reader in readers) else _merge_reshapes(graph, first, readers)


def _has_zero(target: Any) -> bool:
    if target.type in ("Concat", "Cast"):
        return any(map(_has_zero, target.inputs))
    return bool(target.is_const() and not target.get_tensor_value(as_list=False).all())
