"""Pieces of networks in the spellings that libraries save, and the simplify pass alone."""

import itertools
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

import mprewrite
from mprewrite.formats.locating import locate
from mprewrite.formats.reading import read_model
from mprewrite.formats.writing import write_model
from mprewrite.ir.to_proto import to_meta_graph
from mprewrite.passes.compiler import Compiler
from support.graphs import normal, v1, v1_graph
from support.models import model_from

WIDTH = 8
SHAPE = (3, 4, 4, WIDTH)  # Every block takes this shape and gives it back.


class Weights:
    """Makes weights, the same ones each time: `make` turns an array into a constant or a variable."""

    def __init__(self, make=tf.constant):
        self._make, self._seeds = make, itertools.count()

    def kernel(self, *shape):
        return self._make(normal(*shape, seed=next(self._seeds), scale=np.prod(shape[:-1]) ** -0.5))

    def vector(self, *shape, around=0.0):
        return self._make(around + normal(*(shape or [WIDTH]), seed=next(self._seeds), scale=0.2))

    def statistics(self):
        return self.vector(around=1), self.vector(), self.vector(), self.vector(around=1.5)


def tensordot(x, w):
    return tf.tensordot(x, w.kernel(WIDTH, WIDTH), 1)


def flipped_kernel(x, w):
    return tf.reshape(tf.matmul(tf.reshape(x, [-1, WIDTH]), tf.transpose(w.kernel(WIDTH, WIDTH))), [-1, *SHAPE[1:]])


def normalized_kernel(x, w):
    kernel = w.kernel(3, 3, WIDTH, WIDTH)
    return tf.nn.conv2d(x, w.vector(around=1) * tf.math.l2_normalize(kernel, [0, 1, 2]), 1, "SAME")


def heads(x, w):
    split = tf.einsum("abcd,def->abcef", x, w.kernel(WIDTH, 2, WIDTH // 2)) + w.vector(2, WIDTH // 2)
    return tf.reshape(split * w.vector(2, 1, around=1), [-1, *SHAPE[1:]])


def one_dimensional(x, w):
    rows = tf.nn.conv1d(tf.reshape(x, [-1, 4, WIDTH]), w.kernel(3, WIDTH, WIDTH), 1, "SAME")
    return tf.reshape(rows * w.vector(around=1), [-1, *SHAPE[1:]])


def tied(x, w):
    kernel = w.kernel(WIDTH, WIDTH)
    return tf.matmul(x, kernel) * 0.5 + tf.matmul(x, kernel, transpose_b=True) * 0.25


def pre_norm(x, w):
    """Three layers behind one norm, as in a transformer's attention."""
    normalized = layer_norm(x, w)
    first, second = (tensordot(normalized, w) + w.vector() for _ in range(2))
    return first * second + heads(normalized, w)


def rms_norm(x, w):
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)
    return tensordot(w.vector(around=1) * (x * scale), w)


LAYERS = {
    "pre-norm": pre_norm,
    "rms norm": rms_norm,
    "tensordot": tensordot,
    "batched": lambda x, w: tf.matmul(x, w.kernel(WIDTH, WIDTH)),
    "flipped kernel": flipped_kernel,
    "normalized kernel": normalized_kernel,
    "heads": heads,
    "conv1d": one_dimensional,
    "tied": tied,
    "conv": lambda x, w: tf.nn.conv2d(x, w.kernel(3, 3, WIDTH, WIDTH), 1, "SAME"),
    "padded conv": lambda x, w: tf.nn.conv2d(
        tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), w.kernel(3, 3, WIDTH, WIDTH), 1, "VALID"
    ),
    "lopsided conv": lambda x, w: tf.nn.conv2d(
        tf.pad(x, [[0, 0], [2, 0], [1, 1], [0, 0]]), w.kernel(3, 3, WIDTH, WIDTH), 1, "VALID"
    ),
    "dilated": lambda x, w: tf.nn.atrous_conv2d(x, w.kernel(3, 3, WIDTH, WIDTH), 2, "SAME"),
    "depthwise": lambda x, w: tf.nn.depthwise_conv2d(x[..., :4], w.kernel(3, 3, 4, 2), [1] * 4, "SAME"),
    "transposed conv": lambda x, w: tf.nn.conv2d_transpose(x, w.kernel(3, 3, WIDTH, WIDTH), tf.shape(x), 1),
}


def fused_norm(x, w):
    gamma, beta, mean, variance = w.statistics()
    return v1.nn.fused_batch_norm(x, gamma, beta, mean, variance, is_training=False)[0]


def arithmetic_norm(x, w):
    gamma, beta, mean, variance = (tf.reshape(each, [1, 1, 1, WIDTH]) for each in w.statistics())
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


def layer_norm(x, w, axes=(-1,)):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, w.vector(), w.vector(around=1), 1e-5)


def centred_layer_norm(x, w):
    mean, variance = tf.nn.moments(x, [3], keepdims=True)
    return (x - mean) * (tf.math.rsqrt(variance + 1e-3) * w.vector(around=1)) + w.vector()


def attend(x, masked):
    """Self-attention over the rows of an image. `masked(scores, keep)` applies a mask that empties some rows."""
    keep = tf.sequence_mask([0, 1, 3, 4], 4) & tf.not_equal(tf.range(tf.shape(x)[0]), 1)[:, None, None, None]
    return tf.matmul(tf.nn.softmax(masked(tf.matmul(x, x, transpose_b=True) * 0.125, keep)), x)


def dropped(keep):
    return 1 - tf.cast(keep, tf.float32)


CAUSAL = np.tri(4, dtype=bool)
MASKS = {
    "minus 1e9": lambda scores, keep: scores + dropped(keep) * -1e9,
    "less 1e30": lambda scores, keep: scores - 1e30 * dropped(keep) + 1e-9,
    "minus 100": lambda scores, keep: dropped(keep) * -100 + scores,
    "selected": lambda scores, keep: tf.where(keep, scores, -1e9),
    "selected first": lambda scores, keep: tf.where(~keep, tf.float32.min, scores),
    "causal and padded": lambda scores, keep: tf.where(CAUSAL, scores, -1e4) + dropped(keep) * -1e9,
    "selected twice": lambda scores, keep: tf.where(keep, tf.where(CAUSAL, scores, -1e9), -1e9),
    "with a bias": lambda scores, keep: scores + (normal(4, 4) + dropped(keep) * -1e9),
    "two masks": lambda scores, keep: scores + dropped(keep) * -1e9 - 1e9 * dropped(tf.sequence_mask(3, 4)),
}

TAILS = {
    "bias": lambda x, w: tf.nn.bias_add(x, w.vector()),
    "added row": lambda x, w: w.vector(1, WIDTH) + x,
    "fused norm": fused_norm,
    "arithmetic norm": arithmetic_norm,
    "factor": lambda x, w: x * 0.7,
    "divisor": lambda x, w: x / w.vector(around=2),
    "reversed": lambda x, w: w.vector() - x,
    "reciprocal": lambda x, w: 1 / (x * x + 1),
    "per row": lambda x, w: x * w.vector(4, 1, around=1),
    "swapped axes": lambda x, w: tf.transpose(x, [0, 2, 1, 3]),
    "swapped features": lambda x, w: tf.reshape(tf.transpose(x, [0, 3, 2, 1]), [-1, *SHAPE[1:]]),
    "idle": lambda x, w: tf.pad(tf.transpose(x * 1.0, [0, 1, 2, 3]) + 0.0, [[0, 0]] * 4),
    "branch": lambda x, w: tf.nn.relu(x) + x * w.vector(),
    "relu": lambda x, w: tf.nn.relu(x),
    "swish": lambda x, w: tf.nn.silu(x),
    "erfc gelu": lambda x, w: 0.5 * x * tf.math.erfc(-x * 0.7071067811865476),
    "tanh gelu": lambda x, w: tf.nn.gelu(x, approximate=True),
    "layer norm": layer_norm,
    "centred layer norm": centred_layer_norm,
    "instance norm": lambda x, w: layer_norm(x, w, (1, 2)),
    **{f"attention, {name}": lambda x, w, mask=mask: attend(x, mask) for name, mask in MASKS.items()},
}


def chain(*names):
    """Return a network, as a function of its input and a `Weights`."""

    def network(x, w):
        for name in names:
            x = (LAYERS | TAILS)[name](x, w)
        return x

    return network


def save_v2(folder, network, shape=SHAPE):
    module = tf.Module()
    module.weights = []
    network(tf.zeros(shape), Weights(lambda array: module.weights.append(array) or tf.constant(array)))
    module.weights = [tf.Variable(array, name=f"w{i}") for i, array in enumerate(module.weights)]

    def serve(x):
        variables = iter(module.weights)
        return {"y": network(x, Weights(lambda _: next(variables)))}

    module.serve = tf.function(serve, [tf.TensorSpec((None, *shape[1:]), name="x")], autograph=False)
    tf.saved_model.save(module, str(folder / "model"), {"serving_default": module.serve})
    return folder / "model"


def save_v1(folder, network, use_resource):
    with v1_graph(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, *SHAPE[1:]), "x")
        y = network(x, Weights(lambda array: v1.Variable(array, use_resource=use_resource)))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder / "model"), {"x": x}, {"y": y})
    return folder / "model"


def _simplified(model, target):
    compiler = Compiler(model, mprewrite.Options(target=target))
    return compiler.build(compiler.default_recipe).model


def simplified_graph(graph_def, target="any"):
    return to_meta_graph(_simplified(model_from(graph_def), target).programs[0]).graph_def


def simplified_folder(folder, target="any"):
    source, out = locate(folder), Path(tempfile.mkdtemp(dir=folder.parent))
    write_model(_simplified(read_model(source), target), source, [], out, True)
    return out


def served_ops(graph_def):
    """Count the ops that the signature, or the tensor "y", depends on."""
    functions = [f for f in graph_def.library.function if "_serve_" in f.signature.name]
    nodes = [node for function in functions for node in function.node_def if "gradient_guard" not in node.name]
    return Counter(node.op for node in nodes or v1.graph_util.extract_sub_graph(graph_def, ["y"]).node)
