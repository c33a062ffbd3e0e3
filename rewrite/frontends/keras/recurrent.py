"""Trace Keras 3's recurrent layers so that they suit any machine.

Keras 3 traces an LSTM or a GRU as a cuDNN op if this machine has a GPU, and otherwise as a loop. Here it gets both
forms, as in Keras 2, and TensorFlow chooses when it loads the model; see `analysis.implementations`.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from itertools import count
from typing import Any
from unittest.mock import patch

import tensorflow as tf

from mprewrite.analysis.implementations import DEVICE, FAMILY
from mprewrite.frontends.keras.cudnn import CudnnLayer, suits_cudnn
from mprewrite.frontends.keras.interface import layers_of

_WEIGHTS = ("kernel", "recurrent_kernel", "bias")


@contextmanager
def portable_recurrent_layers(model: Any) -> Iterator[None]:
    """Within this context, the model's recurrent layers trace both their forms, and no unused dropout masks.

    They would advance their seeds to draw masks that nothing reads.
    """
    numbers = count()
    with ExitStack() as undo:
        for layer in layers_of(model):
            if vars(layer).get("use_cudnn"):
                undo.enter_context(patch.object(layer, "use_cudnn", False))
                if mode := _cudnn_mode(layer):
                    both_forms = partial(_trace_both_forms, layer, layer.inner_loop, mode, numbers)
                    undo.enter_context(patch.dict(vars(layer), inner_loop=both_forms))
            if hasattr(layer, "cell") and (cells := list(filter(_draws_masks, layers_of(layer)))):
                undo.enter_context(patch.object(layer, "call", _masking_only_in_training(layer.call, cells)))
        yield


def _cudnn_mode(layer: Any) -> str | None:
    """Return "lstm" or "gru" if Keras would run the layer with cuDNN on a GPU."""
    keras, cell = sys.modules["keras"], getattr(layer, "cell", None)
    kinds = {keras.layers.LSTMCell: (keras.layers.LSTM, "lstm"), keras.layers.GRUCell: (keras.layers.GRU, "gru")}
    if cell is None or type(cell) not in kinds:
        return None
    kind, mode = kinds[type(cell)]
    is_standard = (
        type(layer).inner_loop is kind.inner_loop
        and cell.activation in (keras.activations.tanh, keras.ops.tanh, tf.tanh)
        and cell.recurrent_activation in (keras.activations.sigmoid, keras.ops.sigmoid, tf.sigmoid)
        and cell.use_bias
        and getattr(cell, "reset_after", True)
    )
    return mode if is_standard and not (layer.unroll or cell.recurrent_dropout) else None


def _trace_both_forms(
    layer: Any,
    inner_loop: Callable[..., Any],
    mode: str,
    numbers: Iterator[int],
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """Call the layer's `inner_loop` as a function, and add a cuDNN function that may replace it."""
    cell, mask = layer.cell, tf.nest.flatten(mask)[0]
    if cell.dropout or not tf.inside_function() or (mask is not None and len(mask.shape) != 2):
        return inner_loop(sequences, initial_state, mask, training)
    cudnn = CudnnLayer(mode, layer.go_backwards, layer.return_sequences, layer.zero_output_for_mask)

    def recurrent_loop(sequences: Any, states: list[Any], weights: list[Any], mask: Any) -> list[Any]:
        with patch.dict(vars(cell), zip(_WEIGHTS, weights, strict=True)):
            last, outputs, states = inner_loop(sequences, states, mask, False)
        return [outputs if layer.return_sequences else last, *states]

    def recurrent_cudnn(sequences: Any, states: list[Any], weights: list[Any], mask: Any) -> Any:
        fast, slow = (partial(form, sequences, states, weights, mask) for form in (cudnn.run, recurrent_loop))
        return fast() if mask is None else tf.cond(suits_cudnn(sequences, mask), fast, slow)

    tensors = sequences, tf.nest.flatten(initial_state), [getattr(cell, name) for name in _WEIGHTS]
    given = tf.nest.map_structure(lambda each: tf.cast(tf.convert_to_tensor(each), cell.compute_dtype), tensors)
    arguments = *given, None if mask is None else tf.cast(mask, tf.bool)
    # TensorFlow swaps among all the models that a process has loaded, so the name says all that the functions do.
    specs = [each if each is None else (each.dtype.name, each.shape.as_list()) for each in tf.nest.flatten(arguments)]
    family = f"{mode}_{next(numbers)}_{hashlib.sha256(repr((cudnn, specs)).encode()).hexdigest()[:12]}"
    output, *states = _opaque(_member(recurrent_loop, family, "CPU")(*_opaque(arguments)))
    _member(recurrent_cudnn, family, "GPU").get_concrete_function(*arguments).add_to_graph()
    return output, output, states


def _opaque(structure: Any) -> Any:
    """Return copies of the tensors, which hide from a session that some are constant or unused.

    It would specialize the function for that, and then no longer swap it.
    """
    flat = tf.nest.flatten(structure)
    copies = iter(tf.identity_n([each for each in flat if each is not None]))
    return tf.nest.pack_sequence_as(structure, [each if each is None else next(copies) for each in flat])


def _member(form: Callable[..., Any], family: str, device: str) -> Any:
    return tf.function(form, autograph=False, experimental_attributes={FAMILY: family, DEVICE: device})


def _draws_masks(layer: Any) -> bool:
    return "recurrent_dropout" in vars(layer) and hasattr(layer, "get_dropout_mask")


def _masking_only_in_training(call: Callable[..., Any], cells: list[Any]) -> Callable[..., Any]:
    """Return a recurrent layer's `call` with its cells' dropout off, unless it is called with training=True."""

    @wraps(call)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        training = (inspect.signature(call).bind(*arguments, **keywords).arguments | keywords).get("training")
        with ExitStack() as undo:
            for cell in cells if training is None or training is False else ():
                undo.enter_context(patch.multiple(cell, dropout=0.0, recurrent_dropout=0.0))
            return call(*arguments, **keywords)

    return wrapper
