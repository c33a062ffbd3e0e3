"""Compute a Keras LSTM or GRU with cuDNN, to the same results as Keras's loop gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

# Keras orders a GRU's gates update, reset, new, and cuDNN reset, update, new. An LSTM's are alike in both.
_GATE_ORDER = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2)}


def suits_cudnn(sequences: Any, mask: Any) -> Any:
    """Return a tensor that says whether there are rows, each of which has some steps and then only padding."""
    shape, lengths = tf.shape(sequences)[:2], _lengths(mask)
    is_right_padded = tf.reduce_all(tf.equal(mask, tf.sequence_mask(lengths, tf.shape(mask)[1])))
    is_whole = tf.reduce_all(tf.equal(tf.shape(mask), shape) & (shape > 0))
    return is_right_padded & is_whole & tf.reduce_all(lengths > 0)


def _lengths(mask: Any) -> Any:
    return tf.reduce_sum(tf.cast(mask, tf.int32), axis=1)


@dataclass(frozen=True)
class CudnnLayer:
    """The settings of a recurrent layer that its cuDNN form depends on."""

    mode: str  # "lstm" or "gru".
    go_backwards: bool
    return_sequences: bool
    zero_output_for_mask: bool

    def run(self, sequences: Any, states: list[Any], weights: list[Any], mask: Any) -> list[Any]:
        """Return the layer's output and then its last states. A mask must suit cuDNN."""
        lengths = tf.fill(tf.shape(sequences)[:1], tf.shape(sequences)[1]) if mask is None else _lengths(mask)
        if self.go_backwards:
            sequences = tf.reverse_sequence(sequences, lengths, seq_axis=1, batch_axis=0)
        hidden, *carry = (tf.expand_dims(state, 1) for state in states)
        outputs, *last_states = tf.raw_ops.CudnnRNNV3(
            input=sequences,
            input_h=hidden,
            input_c=carry[0] if carry else tf.zeros([], hidden.dtype),
            params=self._parameters(*weights),
            sequence_lengths=lengths,
            rnn_mode=self.mode,
            is_training=False,  # A gradient goes through the loop.
            time_major=False,
        )[: 1 + len(states)]
        last_states = [tf.squeeze(state, 1) for state in last_states]
        return [self._output(outputs, last_states[0], mask), *last_states]

    def _parameters(self, kernel: Any, recurrent_kernel: Any, bias: Any) -> Any:
        """Return cuDNN's one vector: the gates' input matrices, their recurrent matrices, and then the biases."""
        order = _GATE_ORDER[self.mode]
        both = [*order, *(len(order) + gate for gate in order)]
        matrices = [*tf.split(kernel, len(order), axis=1), *tf.split(recurrent_kernel, len(order), axis=1)]
        flat_bias = tf.reshape(bias, [-1]) if self.mode == "gru" else tf.concat([tf.zeros_like(bias), bias], 0)
        biases = tf.split(flat_bias, len(both))
        return tf.concat([*(tf.reshape(tf.transpose(matrices[i]), [-1]) for i in both), *(biases[i] for i in both)], 0)

    def _output(self, outputs: Any, last: Any, mask: Any) -> Any:
        """Return what the loop outputs. At a masked step, that is zeros or the step before's output."""
        if mask is None:
            return outputs if self.return_sequences else last
        zero = tf.zeros([], last.dtype)
        if not self.return_sequences:
            return tf.where(mask[:, -1:], last, zero) if self.zero_output_for_mask and not self.go_backwards else last
        if self.go_backwards:  # The loop meets the padding first, when it has no output yet.
            in_place = tf.reverse_sequence(outputs, _lengths(mask), seq_axis=1, batch_axis=0)
            return tf.reverse(tf.where(mask[..., None], in_place, zero), [1])
        return tf.where(mask[..., None], outputs, zero if self.zero_output_for_mask else last[:, None])
