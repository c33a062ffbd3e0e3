"""Saving a model with each of its ops spelled, at random, in another way that computes the same."""

import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

RESPELLINGS = {
    "AddV2": [lambda x, y: x - (-y), lambda x, y: y + x, lambda x, y: -(-x - y)],
    "Sub": [lambda x, y: x + (-y), lambda x, y: -(y - x), lambda x, y: x + y * -1],
    "Mul": [lambda x, y: y * x, lambda x, y: (-x) * (-y)],
    "RealDiv": [lambda x, y: x * (1 / y), lambda x, y: x * tf.math.reciprocal(y), lambda x, y: y**-1 * x],
    "Neg": [lambda x: x * -1, lambda x: 0 - x],
    "Square": [lambda x: x * x, lambda x: x * tf.identity(x), lambda x: x**2],
    "SquaredDifference": [lambda x, y: tf.square(x - y), lambda x, y: (x - y) * (x - y)],
    "Sqrt": [lambda x: x**0.5],
    "Rsqrt": [lambda x: 1 / tf.sqrt(x), lambda x: x**-0.5],
    "Maximum": [lambda x, y: tf.maximum(y, x), lambda x, y: -tf.minimum(-x, -y)],
    "Minimum": [lambda x, y: tf.minimum(y, x), lambda x, y: -tf.maximum(-x, -y)],
    "Relu": [lambda x: tf.maximum(x, 0.0)],
}
OTHER_OPS = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "BiasAdd", "Sigmoid", "Tanh", "Exp", "Log", "Floor", "Pow"}
OTHER_OPS |= {"Sum", "Mean", "Max", "Softmax", "Abs", "Sin", "Round"}


class Speller:
    """Stands in for the function through which TensorFlow adds every op to a graph."""

    def __init__(self, seed):
        self._random, self._add_op, self._is_busy = random.Random(seed), op_def_library._apply_op_helper, False
        self.variables = []

    def __call__(self, op, name=None, **arguments):
        floats = [key for key, given in arguments.items() if tf.is_tensor(given) and given.dtype == tf.float32]
        if self._is_busy or not floats or (op not in RESPELLINGS and op not in OTHER_OPS):
            return self._add_op(op, name, **arguments)
        self._is_busy = True
        try:
            keys = (
                list(arguments) if op in RESPELLINGS else [k for k in arguments if k in floats or k in ("b", "filter")]
            )
            operands = [tf.convert_to_tensor(arguments[key], tf.float32) for key in keys]

            def plain(*values):
                return self._add_op(op, name, **arguments | dict(zip(keys, values, strict=True)))[3][0]

            result = self._result(op, plain, operands)
        finally:
            self._is_busy = False
        return None, None, result.op, [result]

    def _result(self, op, plain, operands):
        compute = self._random.choice([plain, *RESPELLINGS.get(op, [])])
        factor = tf.get_static_value(operands[-1]) if op == "Mul" else None
        if factor is not None and np.all((abs(factor) > 1e-20) & (abs(factor) < 1e20)) and self._chance(0.5):
            compute, operands = tf.divide, [operands[0], tf.constant(np.float32(1 / factor))]
        operands = [self._disguised(operand) for operand in operands]
        return tf.function(compute, autograph=False)(*operands) if self._chance(0.15) else compute(*operands)

    def _disguised(self, operand):
        if operand.op.type == "Const" and self._chance(0.4):
            content = tf.get_static_value(operand)
            with tf.init_scope():  # A tf.Variable would make the function that is being traced its owner.
                self.variables.append(ResourceVariable(content, trainable=self._chance(0.5)))
            operand = tf.convert_to_tensor(self.variables[-1])
        if self._chance(0.2):
            operand = tf.identity(operand)
        if self._chance(0.15):
            operand = tf.ensure_shape(tf.reshape(tf.reshape(operand, [-1]), tf.shape(operand)), operand.shape)
        return operand

    def _chance(self, probability):
        return self._random.random() < probability


def save_respelled(folder, build, specs, seed):
    """Save `build` with a signature that takes `specs`. With no seed it is saved as it is written.

    Return the folder, and a function that runs what was saved without loading it.
    """
    module, speller = tf.Module(), Speller(seed)
    with pytest.MonkeyPatch.context() as patch:
        if seed is not None:
            patch.setattr(op_def_library, "_apply_op_helper", speller)
        serve = tf.function(lambda **inputs: {"y": build(**inputs)}, autograph=False).get_concrete_function(**specs)
    module.held = speller.variables
    tf.saved_model.save(module, str(folder / "model"), serve)

    def original(**inputs):
        return serve(**{name: tf.constant(array) for name, array in inputs.items()})["y"].numpy()

    return folder / "model", original
