"""A stand-in for CudnnRNNV3 that runs on a CPU, written from cuDNN's documented equations and parameter layout."""

import tensorflow as tf

_GARBAGE = 7.0  # What a padded step outputs. Nothing may rely on it.


def cudnn_rnn(input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major):
    """Run one layer in one direction, batch first. It raises on an empty row, as cuDNN does.

    The parameters are each gate's input matrix W [units, features], each one's recurrent matrix R [units, units],
    the biases bW, and the biases bR. An LSTM's gates are i, f, c, o, and a GRU's r, z, h.
    """
    assert not time_major and input_h.shape[1] == 1
    gates, features, units = {"lstm": 4, "gru": 3}[rnn_mode], input.shape[-1], input_h.shape[-1]
    w, r, bw, br = tf.split(params, [gates * units * size for size in (features, units, 1, 1)])
    w, r = tf.reshape(w, [gates * units, features]), tf.reshape(r, [gates * units, units])
    h, c, outputs = input_h[:, 0], input_c[:, 0] if rnn_mode == "lstm" else input_h[:, 0], []
    with tf.control_dependencies([tf.debugging.assert_positive(sequence_lengths)]):
        input = tf.identity(input)
    for step, x in enumerate(tf.unstack(input, axis=1)):
        wx = tf.split(tf.matmul(x, w, transpose_b=True) + bw, gates, 1)
        rh = tf.split(tf.matmul(h, r, transpose_b=True) + br, gates, 1)
        if rnn_mode == "lstm":
            new_c = tf.sigmoid(wx[1] + rh[1]) * c + tf.sigmoid(wx[0] + rh[0]) * tf.tanh(wx[2] + rh[2])
            new_h = tf.sigmoid(wx[3] + rh[3]) * tf.tanh(new_c)
        else:
            reset, update = tf.sigmoid(wx[0] + rh[0]), tf.sigmoid(wx[1] + rh[1])
            new_h = new_c = (1 - update) * tf.tanh(wx[2] + reset * rh[2]) + update * h
        is_live = (step < sequence_lengths)[:, None]
        h, c = tf.where(is_live, new_h, h), tf.where(is_live, new_c, c)
        outputs.append(tf.where(is_live, new_h, _GARBAGE))
    return tf.stack(outputs, 1), h[:, None], c[:, None], None, None
