"""Every import from TensorFlow's private modules, so that after an upgrade they break in one place.

Private attributes are also used in live/ (`Trackable` and Keras) and in frontends/ (Keras).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism.function_type import FunctionType, Parameter
from tensorflow.core.protobuf.control_flow_pb2 import CondContextDef, WhileContextDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.framework.kernels import get_all_registered_kernels
from tensorflow.python.framework.op_def_registry import get as registered_op_def
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.lib.io._pywrap_record_io import RecordIterator
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.handle_data_util import get_resource_handle_data
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model.registration import register_checkpoint_saver
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState
from tensorflow.python.util import _pywrap_util_port, _pywrap_utils


def onednn_computes(dtype: int) -> bool:
    """Whether oneDNN is on, and this CPU has instructions for the dtype."""
    return bool(_pywrap_util_port.IsMklEnabled() and _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype))


def onednn_blocks_fusing(dtype: int) -> bool:
    """Whether Grappler fuses no op of this dtype, on any device, because oneDNN is on and the CPU lacks the dtype."""
    return bool(_pywrap_util_port.IsMklEnabled() and not _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype))


def is_compiling() -> bool:
    """Return whether XLA will compile the graph that is being traced."""
    return bool(GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def function_being_traced() -> Any:
    """Return the graph of the innermost function that is being traced, or None. Loops and branches do not count."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph if tf.inside_function() and hasattr(graph, "outer_graph") else None


def content_of(handle: Any) -> tuple[int, Any] | None:
    """Return the dtype and shape proto of the variable behind a graph's tensor, or None if it is no such handle."""
    contents = get_resource_handle_data(handle).shape_and_type if handle.dtype == tf.resource else []
    return (contents[0].dtype, contents[0].shape) if len(contents) == 1 else None


def register_function(definition: FunctionDef, callees: Iterable[Any]) -> Any:
    """Give the runtime a function, for as long as the result lives. `callees` must hold the indirect ones too.

    Unlike TensorFlow's importer, this builds no Python graph, which would take as long as tracing did.
    """
    arguments, results = definition.signature.input_arg, definition.signature.output_arg
    parameters = [
        Parameter(f"input_{i}", Parameter.POSITIONAL_ONLY, False, tf.TensorSpec(None, argument.type))
        for i, argument in enumerate(arguments)
    ]
    returned = trace_type.from_value(tuple(tf.TensorSpec(None, result.type) for result in results))
    context.context().add_function_def(definition)
    kind = FunctionType(parameters, return_annotation=returned)
    return AtomicFunction(definition.signature.name, context.context(), kind, list(callees))


def add_call(function: Any, inputs: Sequence[Any]) -> Any:
    """Add a call of a registered function to the graph that is being traced, and return the op."""
    graph, signature = tf.compat.v1.get_default_graph(), function.cached_definition.signature
    graph._add_function_recursive(function)
    dtypes = [result.type for result in signature.output_arg]
    attrs = {
        "Tin": AttrValue(list={"type": [argument.type for argument in signature.input_arg]}),
        "Tout": AttrValue(list={"type": dtypes}),
        "f": AttrValue(func={"name": signature.name}),
        "config_proto": AttrValue(s=context.context().function_call_options.config_proto_serialized),
    }
    op = "StatefulPartitionedCall" if signature.is_stateful else "PartitionedCall"
    return graph.create_op(op, [graph.capture(tensor) for tensor in inputs], dtypes, name=op, attrs=attrs)


def set_gradient(op: Any, gradient: Callable[..., Any]) -> None:
    """Make TensorFlow differentiate this one op with `gradient(op, *upstream)`."""
    op._gradient_function = gradient


def differentiate_instead(concrete: Any, call: Any, upstream: Sequence[Any]) -> Any:
    """Point a call at `concrete`, which takes and returns the same, and return the gradients of its inputs."""
    return concrete._get_gradient_function()(call, *upstream)


def capture_on_each_call(graph: Any, key: object, supply: Callable[[], Any]) -> None:
    """Give a function's graph an unused boolean input, which `supply` makes in Python whenever it is called."""
    captures, spec = graph.function_captures, tf.TensorSpec((), tf.bool)
    if key not in captures.by_ref_internal:
        placeholder = spec.placeholder_value(trace_type.InternalPlaceholderContext(graph))
        captures.add_or_replace(key=key, external=supply, internal=placeholder, tracetype=spec, is_by_ref=True)
