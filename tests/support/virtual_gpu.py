"""Grappler's work on a model for a GPU that is not there, and a type check of what comes out."""

from functools import cache

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import device_properties_pb2, saved_model_pb2
from tensorflow.python.framework import function_def_to_graph, kernels, op_def_registry
from tensorflow.python.grappler import cluster, tf_optimizer

v1 = tf.compat.v1
_HOST = "/job:localhost/replica:0/task:0/device:"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@cache
def _machine():
    cpu, gpu = (device_properties_pb2.NamedDevice(name=f"{_HOST}{kind}:0") for kind in ("CPU", "GPU"))
    cpu.properties.type, gpu.properties.type, gpu.properties.vendor = "CPU", "GPU", "NVIDIA"
    gpu.properties.environment.update(architecture="8.0", cuda="12000", cudnn="9000")
    return cluster.Cluster(devices=[cpu, gpu])


@cache
def _has_gpu_kernel(op):
    return any(kernel.device_type != "CPU" for kernel in kernels.get_registered_kernels_for_op(op).kernel)


def _functions_in_use(graph_def):
    library = {function.signature.name: function for function in graph_def.library.function}
    used, pending = {}, list(graph_def.node)
    while pending:
        node = pending.pop()
        for name in (node.op, *(f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))):
            if name in library and name not in used:
                used[name] = library[name]
                pending += library[name].node_def
    return used


def nodes_in_use(graph_def):
    return [*graph_def.node, *(node for f in _functions_in_use(graph_def).values() for node in f.node_def)]


def optimized(meta):
    """The graph as a GPU would run the signatures, or without any, all the loose ends."""
    graph_def = meta.graph_def
    ends = [i.name for s in meta.signature_def.values() for i in s.outputs.values() if i.name]
    read = {name.lstrip("^").partition(":")[0] for node in graph_def.node for name in node.input}
    item = v1.MetaGraphDef(graph_def=graph_def)
    item.collection_def["train_op"].node_list.value.extend(ends or {node.name for node in graph_def.node} - read)
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    for function in item.graph_def.library.function:
        if "api_implements" in function.attr:  # As under tf.saved_model.load, it is swapped before it is specialized.
            function.attr["_nospecialize"].b = True
    for nodes in (item.graph_def.node, *(function.node_def for function in item.graph_def.library.function)):
        for node in nodes:
            node.device = f"{_HOST}{'GPU' if _has_gpu_kernel(node.op) else 'CPU'}:0"
    return tf_optimizer.OptimizeGraph(config, item, cluster=_machine())


def _check_variables(nodes, handles, library):
    """`handles` gives the dtype of each variable that comes in by name."""
    by_name = {node.name: node for node in nodes}

    def dtype_behind(tensor):
        node = by_name.get(name := tensor.partition(":")[0])
        if node is None:
            return handles.get(name)
        if node.op in ("Identity", "Enter", "Switch"):
            return dtype_behind(node.input[0])
        return node.attr["dtype"].type if node.op == "VarHandleOp" else None

    for node in nodes:
        if node.op in ("ReadVariableOp", "AssignVariableOp", "ResourceGather"):
            assert dtype_behind(node.input[0]) in (None, node.attr["dtype"].type), f"{node.name} mistakes its variable"
        elif node.op in _CALLS:
            function = library[node.attr["f"].func.name]
            passed = zip(function.signature.input_arg, node.input, strict=False)
            _check_variables(function.node_def, {arg.name: dtype_behind(tensor) for arg, tensor in passed}, library)


def type_check(graph_def):
    """Raise unless every edge, call and variable access has the dtypes that both of its ends expect."""
    library = _functions_in_use(graph_def)
    for node in nodes_in_use(graph_def):
        for attr in ("_output_shapes", "_class"):
            node.attr.pop(attr, None)
        if node.op in _CALLS:
            signature = library[node.attr["f"].func.name].signature
            for attr, parameters in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
                assert list(node.attr[attr].list.type) == [p.type for p in parameters], (
                    f"{node.name} has a wrong {attr}"
                )
    _check_variables(graph_def.node, {}, library)
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(graph_def, name="")
        for function in library.values():
            body, _ = function_def_to_graph.function_def_to_graph_def(function)
            body.library.CopyFrom(graph_def.library)
            with tf.Graph().as_default():
                tf.graph_util.import_graph_def(body, name="")


def _read(file, message):
    return (
        text_format.Parse(file.read_text(), message)
        if file.suffix == ".pbtxt"
        else message.FromString(file.read_bytes())
    )


def _meta_graphs(model):
    if isinstance(model, v1.GraphDef):
        return [v1.MetaGraphDef(graph_def=model)]
    if model.stem == "saved_model":
        return _read(model, saved_model_pb2.SavedModel()).meta_graphs
    if model.name.endswith(".meta"):  # A checkpoint without a stem has the file ".meta", which has no suffix.
        return [_read(model, v1.MetaGraphDef())]
    return _meta_graphs(_read(model, v1.GraphDef()))


def assert_fits_a_gpu(model):
    """`model` is a GraphDef or a model file. It fails if it has a custom op, which Grappler cannot take."""
    metas = _meta_graphs(model)
    assert metas and all(meta.graph_def.node for meta in metas), "there is no graph to check"
    for meta in metas:
        functions = {function.signature.name for function in meta.graph_def.library.function}
        custom = {node.op for node in nodes_in_use(meta.graph_def) if not op_def_registry.get(node.op)} - functions
        assert not custom, f"the virtual GPU cannot check {sorted(custom)}"
        type_check(optimized(meta))


def cudnn_dtypes(meta):
    """The dtype of each cuDNN op that a GPU would run, once the swapped graph has passed the type check."""
    type_check(graph := optimized(meta))
    on_gpu = nodes_in_use(graph)
    found = (node for node in on_gpu if node.op.startswith("Cudnn"))
    return sorted((unversioned(node.op), tf.as_dtype(node.attr["T"].type).name) for node in found)


def unversioned(op):
    """Which version of a cuDNN op a layer uses depends on the release of Keras."""
    return op.removesuffix("V3")
