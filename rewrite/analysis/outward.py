"""Which nodes reach a file, the network or Python, whether or not TensorFlow calls them stateful."""

from __future__ import annotations

import re

from mprewrite.ir.graph import Node

_OUTWARD = re.compile(
    r"File|PyFunc|Dataset|Iterator|Queue|Reader|Rpc|^Debug(?!Gradient)|^ImmutableConst|^Abort|^Save|^Restore|^Load"
    r"|Checkpoint|Vocab|Send|Recv|Collective|Nccl|Remote|Host|XlaCustomCall|TPU"
)
# A compiled module only computes, unless it talks to the host or calls code of its own.
_OUTWARD_IN_MODULE = re.compile(rb"(infeed|outfeed|send|recv)_v\d|hlo\.(infeed|outfeed|send|recv)")
_OUTWARD_CALL = re.compile(rb"(?i)(tf|[cg]pu_|python_?|host_?)callback|__gpu\$|triton|mosaic|ptx")
_BYTECODE = b"ML\xefR"
# For each attribute that can name a file or an address, the values that name none.
_HARMLESS_VALUES = {
    "descriptor_source": re.compile(rb"(?s)(local://|bytes://.*)?"),
    "output_stream": re.compile(rb"(?s)(?!.*file:).*"),
}
_NAMES_A_PLACE = re.compile(r"(^|_)(file(name)?|path|dir(ectory)?|url|address)s?($|_)|^debug_ops_spec$")


def reaches_outside(node: Node) -> bool:
    """Return whether the op, or a path in one of its attributes, may touch anything but the model."""
    if node.op in node.graph.program.functions:
        return False
    if node.op == "XlaCallModule":
        module = node.attr("module")
        return bool(module.placeholder) or _module_reaches_out(module.s)
    return bool(_OUTWARD.search(node.op)) or any(_names_a_place(node, name) for name in node.proto.attr)


def _names_a_place(node: Node, name: str) -> bool:
    harmless = _HARMLESS_VALUES.get(name)
    if name.startswith("_") or not (harmless or _NAMES_A_PLACE.search(name)):
        return False
    attr = node.attr(name)
    texts = [text for text in (attr.s, *attr.list.s) if text]
    # A placeholder takes its value from the function's caller.
    return bool(attr.placeholder) or any(not (harmless and harmless.fullmatch(text)) for text in texts)


def _module_reaches_out(module: bytes) -> bool:
    may_hide_names = not module.startswith(_BYTECODE) and b"\\" in module
    calls_out = b"custom_call" in module and _OUTWARD_CALL.search(module)
    return bool(may_hide_names or calls_out or _OUTWARD_IN_MODULE.search(module))
