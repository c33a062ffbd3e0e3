"""Turn a SavedModel's serving signature into StableHLO whose arguments are the inputs and the variables."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from numpy.typing import NDArray
from virtual_gpu import meta_graph_of, optimize, unplace

Arrays = Mapping[str, NDArray[Any]]


class Lowered(NamedTuple):
    text: str
    arguments: list[tuple[str, NDArray[Any]]]  # The name and real value of each argument of @main.
    outputs: list[str]  # @main returns these, and then each variable that it writes.

    @property
    def takes_every_argument(self) -> bool:
        """Whether XLA took none of them for a constant."""
        start = self.text.index("@main(")
        return self.text.count("%arg", start, self.text.index("\n", start)) == len(self.arguments)


def lower(model: Path, inputs: Arrays, with_grappler: bool = False) -> Lowered:
    """Lower the signature for the shapes of `inputs`. `with_grappler` applies auto_mixed_precision first."""
    loaded = tf.saved_model.load(str(model))
    signature = loaded.signatures["serving_default"]
    call = _mixed_by_grappler(signature) if with_grappler else signature
    compiled = tf.function(lambda given: call(**given), jit_compile=True, autograph=False)
    tensors = {name: tf.constant(array) for name, array in inputs.items()}
    text = compiled.experimental_get_compiler_ir(tensors)(stage="stablehlo")
    text = text.replace("= mhlo.copy ", "= stablehlo.convert ")  # Both change nothing, but JAX 0.11 refuses the first.
    variables = {id(variable.handle): variable for variable in signature.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in compiled.get_concrete_function(tensors).captured_inputs]
    weights = [(getattr(item, "name", "constant").removesuffix(":0"), item.numpy()) for item in captured]
    return Lowered(text, [*sorted(inputs.items()), *weights], sorted(signature.structured_outputs))


def _mixed_by_grappler(signature: tf.types.experimental.ConcreteFunction) -> Callable[..., list[tf.Tensor]]:
    """Inline the calls and run auto_mixed_precision alone: XLA cannot compile the ops that Grappler fuses.

    As in a loaded SavedModel, the variables stay float32 and are cast on every run.
    """
    meta = meta_graph_of(signature)
    optimize(meta, keep_control_flow=True, optimizers=["function"])
    optimize(meta, keep_control_flow=True, optimizers=["auto_mixed_precision"])
    unplace(meta.graph_def)

    def call(**inputs: tf.Tensor) -> list[tf.Tensor]:
        values = [*tf.nest.flatten(inputs), *map(tf.compat.v1.get_default_graph().capture, signature.captured_inputs)]
        feeds = {placeholder.name: value for placeholder, value in zip(signature.inputs, values, strict=True)}
        fetches = [tensor.name for tensor in signature.outputs]
        return list(tf.graph_util.import_graph_def(meta.graph_def, feeds, fetches))

    return call
