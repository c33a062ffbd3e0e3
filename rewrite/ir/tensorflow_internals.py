"""Every import from inside TensorFlow, so that an upgrade has one place to break."""

from __future__ import annotations

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.control_flow_pb2 import CondContextDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.framework.kernels import get_all_registered_kernels
from tensorflow.python.framework.op_def_registry import get as registered_op_def
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState
from tensorflow.python.util import _pywrap_util_port, _pywrap_utils

__all__ = [
    "AssetFileDef",
    "AttrValue",
    "CheckpointState",
    "CondContextDef",
    "FunctionDef",
    "GraphDef",
    "MetaGraphDef",
    "NodeDef",
    "OpDef",
    "SavedModel",
    "TrackableObjectGraph",
    "VariableDef",
    "get_all_registered_kernels",
    "onednn_blocks_fusing",
    "registered_op_def",
]


def onednn_blocks_fusing(dtype: int) -> bool:
    """Whether Grappler fuses no op of this dtype, on any device, because oneDNN is on and the CPU lacks the dtype."""
    return bool(_pywrap_util_port.IsMklEnabled() and not _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype))
