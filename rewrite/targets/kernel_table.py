"""Regenerate half_kernels.json. Needs the standard tensorflow wheel, but no GPU."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import tensorflow as tf

from mprewrite.ir.dtypes import HALF_FORMATS
from mprewrite.ir.tensorflow_internals import get_all_registered_kernels, registered_op_def

TABLE = Path(__file__).resolve().with_name("half_kernels.json")


def accepts(kernel: Any, attr: str, dtype: int) -> bool:
    return all(dtype in rule.allowed_values.list.type for rule in kernel.constraint if rule.name == attr)


def kernel_table() -> dict[str, dict[str, list[str]]]:
    """For each half format and op, the type attributes that have both a GPU and a CPU kernel."""
    kernels = defaultdict(list)
    for kernel in get_all_registered_kernels().kernel:
        if not kernel.label and not kernel.op.startswith("_"):
            kernels[kernel.op, kernel.device_type.replace("DEFAULT", "GPU")].append(kernel)
    table: dict[str, dict[str, list[str]]] = {name: {} for name in HALF_FORMATS}
    for op in sorted({op for op, _ in kernels}):
        definition = registered_op_def(op)
        for attr in definition.attr if definition else []:
            for name, half in HALF_FORMATS.items():
                allowed = attr.allowed_values.list.type
                has_kernels = (any(accepts(k, attr.name, half.dtype) for k in kernels[op, d]) for d in ("GPU", "CPU"))
                if "type" in attr.type and (not allowed or half.dtype in allowed) and all(has_kernels):
                    table[name].setdefault(op, []).append(attr.name)
    return table


if __name__ == "__main__":
    if not tf.test.is_built_with_cuda():
        raise SystemExit("This build of TensorFlow lists no GPU kernels. Install the standard tensorflow wheel.")
    TABLE.write_text(json.dumps(kernel_table(), separators=(",", ":")).replace("],", "],\n") + "\n")
