"""Count the kernels and bytes of a network in float16, and print JSON. Usage: python gpu_work.py NETWORK_FOLDER

Run it with TF_ENABLE_ONEDNN_OPTS=0: with oneDNN on, the host's CPU decides which float16 ops Grappler fuses.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from freezing import frozen_in_float16
from networks import convert
from sessions import Runner, frozen_runner, saved_model_runner
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from virtual_gpu import meta_graph_of, nodes_in_use, optimize

SERVING = "serving_default"
SOURCES = {"_Arg", "Const", "Placeholder", "PlaceholderWithDefault", "ReadVariableOp", "VarHandleOp", "VariableV2"}
VIEWS = {"ExpandDims", "Identity", "IdentityN", "Reshape", "Squeeze", "StopGradient"}
SHAPES = {"Rank", "Shape", "ShapeN", "Size"}
CONTROL = {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "NoOp", "Switch"}
FREE_OPS = SOURCES | VIEWS | SHAPES | CONTROL | {"PartitionedCall", "StatefulPartitionedCall"}
FLOAT_BYTES = {dtype.as_datatype_enum: dtype.size for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}


def kernels(model: Path, with_grappler: bool = False) -> int:
    """Count the nodes that would launch work on a GPU, once TensorFlow has optimized the serving signature for it."""
    # The saved graph states its variables' shapes, which a running model knows too, and which fusion depends on.
    (saved,) = SavedModel.FromString((model / "saved_model.pb").read_bytes()).meta_graphs
    meta = MetaGraphDef(graph_def=saved.graph_def, signature_def={SERVING: saved.signature_def[SERVING]})
    return _kernels_in(meta, auto_mixed_precision="ON" if with_grappler else "OFF")


def step_kernels(step: tf.types.experimental.PolymorphicFunction, batch: object) -> int:
    """Count the same for a training step. Both sides of a branch count, though Keras' side for a skip is small."""
    concrete = step.get_concrete_function(batch)
    meta = meta_graph_of(concrete)
    meta.collection_def["train_op"].node_list.value.extend(op.name for op in concrete.graph.control_outputs)
    return _kernels_in(meta, remapping="OFF")  # With oneDNN on, it would fuse as for this CPU.


def _kernels_in(meta: MetaGraphDef, **settings: str) -> int:
    optimize(meta, optimizers=["function"])  # Only inlined ops can be placed one by one.
    optimize(meta, **settings)
    return sum(map(_launches_kernel, nodes_in_use(meta.graph_def)))


def _launches_kernel(node: NodeDef) -> bool:
    result_types = (node.attr[name].type for name in ("T", "Tout", "Tparams", "DstT", "dtype") if name in node.attr)
    computes_a_shape = next(result_types, None) == tf.int32.as_datatype_enum  # TensorFlow keeps int32 on the host.
    return not (computes_a_shape or node.op in FREE_OPS)


def bytes_written(runner: Runner) -> int:
    """Add up the floating-point tensors that one run computes."""
    trace = runner.trace()
    computing = {node.name for graph in trace.partition_graphs for node in graph.node if node.op not in FREE_OPS}
    steps = (step for device in trace.step_stats.dev_stats for step in device.node_stats if step.node_name in computing)
    tensors = (output.tensor_description for step in steps for output in step.output)
    return sum(FLOAT_BYTES.get(tensor.dtype, 0) * math.prod(dim.size for dim in tensor.shape.dim) for tensor in tensors)


def count_work(network: Path, converted: Path) -> dict[str, dict[str, int]]:
    model, inputs = network / "model", dict(np.load(network / "heldout.npz"))
    return {
        "kernels": {
            "float32": kernels(model),
            "grappler": kernels(model, with_grappler=True),
            "mprewrite": kernels(converted),
        },
        # Fusion is off, because a CPU fuses other ops than a GPU does.
        "bytes": {
            "float32": bytes_written(saved_model_runner(model, inputs, remapping="OFF")),
            "grappler-frozen": bytes_written(frozen_runner(frozen_in_float16(model), inputs, remapping="OFF")),
            "mprewrite": bytes_written(saved_model_runner(converted, inputs, remapping="OFF")),
        },
    }


if __name__ == "__main__":
    network = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(count_work(network, convert(network, Path(scratch, "model"), ["--target", "gpu"]))))
