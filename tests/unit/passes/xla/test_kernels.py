"""The list of compilable ops, against TensorFlow's own registries."""

from collections import defaultdict

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from mprewrite.passes.xla.kernels import KERNELS
from mprewrite.targets.kernel_table import accepts


def test_every_constant_operand_is_an_operand():
    for op, (_, constants) in KERNELS.items():
        assert set(constants) <= {"", *(argument.name for argument in op_def_registry.get(op).input_arg)}, op


def test_xla_has_a_kernel_for_every_listed_op_and_dtype():
    tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.ones(2))  # This registers XLA's kernels.
    registered = defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        registered[kernel.op, kernel.device_type].append(kernel)
    devices = ["XLA_CPU_JIT", "XLA_GPU_JIT"] if tf.test.is_built_with_cuda() else ["XLA_CPU_JIT"]
    for op, (dtypes, _) in KERNELS.items():
        allowed = next((a.allowed_values.list.type for a in op_def_registry.get(op).attr if a.name == "T"), ())
        for device in devices:
            for dtype in dtypes.intersection(allowed or dtypes):
                assert any(accepts(kernel, "T", dtype) for kernel in registered[op, device]), (op, device, dtype)
