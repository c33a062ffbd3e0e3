"""What a model is planned for: a half format, its kernels and costs, and the rewrites that suit it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib import resources

from mprewrite.ir.dtypes import BFLOAT16, HALF_FORMATS, HalfFormat
from mprewrite.ir.graph import ARGUMENT, RESULT, Node, Slot
from mprewrite.ops import CALLERS
from mprewrite.options import Options, chosen_dtype
from mprewrite.reasons import Reason, Rule
from mprewrite.targets.kernel_faults import cpu_fault, gpu_fault

GPU_ONLY = " on a GPU alone"  # Follows a format's name in the kernel table.
_KERNEL_FREE = CALLERS | {ARGUMENT, RESULT}
_LAUNCH = 512  # What starting one more kernel costs, in bytes written.

FUSED_TRAINING = "fuse-training"
_SHORTER_SPELLINGS = frozenset({"idle-ops", "transposes", "pads", "swish", "gelu", "layer-norm", "masks", "biases"})
_FOR_EVERY_DEVICE = _SHORTER_SPELLINGS | {"fold-weights", "lookups", "unread-rows"}
_FOR_ONEDNN = ("flat-matmuls", "fused-activations", "fused-norms", "fused-sums", "fused-swishes")
_FOR_DEVICE = {
    "any": {"channels-last"},
    "gpu": {"fused-norms", "joint-projections"},
    "cpu": {"channels-last", "unread-pixels", *_FOR_ONEDNN},
}
SIMPLIFICATIONS = _FOR_EVERY_DEVICE.union(*_FOR_DEVICE.values()) - {"channels-last"}


@cache
def _kernel_table() -> dict[str, dict[str, list[str]]]:
    """Return the table that kernel_table.py wrote. It is shipped so that every build of TensorFlow decides alike."""
    return dict(json.loads(resources.files(__package__).joinpath("half_kernels.json").read_text()))


def has_only_gpu_kernel(op: str, half: HalfFormat) -> bool:
    """Return whether a CPU runs the op in float32, but only a GPU does in this format."""
    return op in _kernel_table()[half.name + GPU_ONLY]


@dataclass(frozen=True)
class Target:
    """The hardware that a result is for: its kernels, its costs in bytes written, and the rewrites that suit it."""

    half: HalfFormat
    device: str  # As --target names it.

    @property
    def runs_on_cpu(self) -> bool:
        return self.device != "gpu"

    @property
    def rewrites(self) -> frozenset[str]:
        """The passes and simplifications that respell a model for it."""
        return _FOR_EVERY_DEVICE | _FOR_DEVICE[self.device] | {FUSED_TRAINING}

    def may_need_gpu(self, node: Node) -> bool:
        """Return whether the node may use a kernel that a CPU lacks, or gets wrong."""
        return not self.runs_on_cpu and "CPU" not in node.device.upper().rpartition("/")[2]

    def supports(self, slot: Slot) -> bool:
        """Return whether each device that may run the node has a kernel with this dtype in half."""
        node = slot.node
        if node.op in _KERNEL_FREE:
            return True
        # A meta graph lists its ops as the TensorFlow that wrote it knew them, and it must still load there.
        written = node.graph.program.custom_ops.get(node.op)
        allowed = written.allowed.get(slot.attr) if written else None
        parts = ("", GPU_ONLY) if self.may_need_gpu(node) else ("",)
        is_listed = any(slot.attr in _kernel_table()[self.half.name + part].get(node.op, []) for part in parts)
        return is_listed and (not allowed or self.half.dtype in allowed)

    def objection(self, node: Node) -> Reason | None:
        """Return what is wrong with a listed half kernel for this node, on a device that may run it."""
        if fault := gpu_fault(node, self.half):
            return Rule.GPU_KERNEL(f"{fault} in {self.half.name}; --force-half overrides this")
        if fault := None if self.may_need_gpu(node) else cpu_fault(node, self.half):
            return Rule.CPU_KERNEL(f"{fault} in {self.half.name}; --target gpu or --force-half overrides this")
        return None

    @property
    def widens_to_compute(self) -> bool:
        """Whether element-wise ops gain nothing from half: a CPU widens each bfloat16 number, and rounds it again."""
        return self.device == "cpu" and self.half.dtype == BFLOAT16

    def averages_in_float32(self, node: Node) -> bool:
        """Return whether the node is a mean that only a GPU will run. Its kernel sums any axes in float32."""
        return node.op == "Mean" and self.may_need_gpu(node)

    def saving(self, elements: int) -> int:
        """Return what is saved by writing a tensor in half."""
        return 2 * elements

    def narrowing_cost(self, elements: int) -> int:
        return 2 * elements + _LAUNCH

    def widening_cost(self, elements: int) -> int:
        return 4 * elements + _LAUNCH


def chosen_target(options: Options) -> Target:
    # With float32 nothing becomes half, so any format does.
    return Target(HALF_FORMATS.get(chosen_dtype(options), HALF_FORMATS["float16"]), options.target)
