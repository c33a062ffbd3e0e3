"""What XLA compiles in a written model."""

from collections import Counter

from support.graphs import all_nodes


def compiled_calls(graph_def):
    return [node for node in all_nodes(graph_def) if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b]


def compiled_ops(graph_def):
    """Count the ops of the functions that are called under XLA, and of those that they call."""
    library = {function.signature.name: function for function in graph_def.library.function}
    names = [call.attr["f"].func.name for call in compiled_calls(graph_def)]
    for name in names:
        names += [node.attr["f"].func.name for node in library[name].node_def if "f" in node.attr]
    return Counter(node.op for name in set(names) for node in library[name].node_def)
