"""Small trainable models, in TensorFlow 2 and TensorFlow 1 style."""

import re
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from support.graphs import all_nodes, normal, v1, v1_graph
from support.saved import digest, loaded_session, meta_graph

X, Y = normal(16, 8, seed=1), normal(16, 4, seed=2)
POISON = np.full_like(Y, np.inf)
NO_CASTS = {"skip": ["fuse-training", "insert-casts", "store-weights"], "loss_scale": 1024}
_STATE_IN_VARIABLES = re.compile(
    r"VarHandleOp|\w+VariableOp|VariableShape|Resource(Apply|SparseApply|Scatter|Gather|StridedSlice)\w*"
    r"|StatefulPartitionedCall|If|While|Case|Assert|CheckNumerics|SaveV2|RestoreV2|MergeV2Checkpoints|DisableCopyOnRead"
)
_IDLE, _MOST_IDLE = {}, 2


class Net(tf.Module):
    def __init__(self, dtype=np.float32, activation=tf.tanh):
        self.w1, self.b1 = (
            tf.Variable(normal(8, 8, scale=0.4).astype(dtype), name="w1"),
            tf.Variable(np.zeros(8, dtype), name="b1"),
        )
        self.w2 = tf.Variable(normal(8, 4, scale=0.4).astype(dtype), name="w2")
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False, name="count")
        self._activation = activation

    @property
    def weights(self):
        return [self.w1, self.b1, self.w2]

    def predict(self, x):
        return self._activation(tf.nn.bias_add(x @ self.w1, self.b1)) @ self.w2

    def loss(self, x, y):
        return tf.reduce_mean(tf.square(self.predict(x) - y))

    def gradients(self, x, y, loss=None):
        with tf.GradientTape() as tape:
            value = (loss or self.loss)(x, y)
        return value, tape.gradient(value, self.weights)

    def descend(self, gradients, rate=0.1):
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.assign_sub(rate * gradient)
        self.count.assign_add(1)


def state_variable(name, initial):
    return tf.Variable(initial, trainable=False, name=name)


def plain_step(net, x, y):
    loss, gradients = net.gradients(x, y)
    net.descend(gradients)
    return loss


def save_trainer(folder, step=plain_step, net=None, dtype=tf.float32, jit=False):
    net, options = net or Net(), tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    specs = [tf.TensorSpec([None, 8], dtype, "x"), tf.TensorSpec([None, 4], dtype, "y")]
    net.train = tf.function(lambda x, y: {"loss": step(net, x, y)}, specs, autograph=False, jit_compile=jit)
    net.serve = tf.function(lambda x: {"y": net.predict(x)}, specs[:1], autograph=False)
    tf.saved_model.save(net, str(folder / "model"), {"train": net.train, "serving_default": net.serve}, options)
    return folder / "model"


class Loaded:
    """A TensorFlow 2 trainer under the object loader."""

    def __init__(self, folder):
        self.root = tf.saved_model.load(str(folder))

    def step(self, x=X, y=Y):
        return self.root.signatures["train"](x=tf.constant(x), y=tf.constant(y))["loss"].numpy()

    def variables(self):
        return [v for v in tf.train.TrackableView(self.root).descendants() if isinstance(v, tf.Variable)]

    def state(self):
        return {v.name[:-2]: v.numpy() for v in self.variables()}


def _keeps_state_outside_variables(folder):
    """Random ops, tables and iterators do, and only a new load resets them."""
    schemas = filter(None, map(op_def_registry.get, {node.op for node in all_nodes(meta_graph(folder).graph_def)}))
    return any(schema.is_stateful and not _STATE_IN_VARIABLES.fullmatch(schema.name) for schema in schemas)


@contextmanager
def _as_if_just_loaded(folder):
    """Yield a Loaded. A recent one of the same files is used again, as loading costs more than the steps do."""
    key = (folder, frozenset(digest(folder).items()), str(tf.config.optimizer.get_experimental_options()))
    if key in _IDLE:
        model, start = _IDLE.pop(key)
        for variable, value in start:
            variable.assign(value)
    else:
        model = Loaded(folder)
        start = [(variable, np.array(variable.numpy())) for variable in model.variables()]
    yield model
    if not _keeps_state_outside_variables(folder):
        _IDLE[key] = model, start
        if len(_IDLE) > _MOST_IDLE:
            del _IDLE[next(iter(_IDLE))]


def v1_loss(x, y, resource=False, dtype=np.float32):
    with v1.variable_scope("", reuse=v1.AUTO_REUSE, use_resource=resource):
        w1 = v1.get_variable("w1", initializer=normal(8, 8, scale=0.4).astype(dtype), dtype=dtype)
        w2 = v1.get_variable("w2", initializer=normal(8, 4, scale=0.4).astype(dtype), dtype=dtype)
    return tf.reduce_mean(tf.square(tf.tanh(x @ w1) @ w2 - y))


def save_v1_trainer(folder, build, dtype=tf.float32, old_control_flow=True):
    """`build(x, y)` returns the loss and the train op, which get the names "loss" and "train"."""
    with v1_graph(old_control_flow), v1.Session() as session:
        loss, train = build(v1.placeholder(dtype, [None, 8], "x"), v1.placeholder(dtype, [None, 4], "y"))
        tf.identity(loss, name="loss")
        tf.group(train, name="train")
        session.graph.clear_collection("train_op")  # An optimizer within a function leaves a stale name there.
        session.run(v1.global_variables_initializer())
        (folder / "in").mkdir(parents=True)
        v1.train.Saver().save(session, str(folder / "in" / "model"))
    return folder / "in" / "model.meta"


class InSession:
    def __init__(self, session, meta):
        self.session, self.meta = session, meta

    def step(self, x=X, y=Y, fetch="loss:0", target="train"):
        return self.session.run([fetch, target], {"x:0": x, "y:0": y})[0]

    def state(self):
        return self.session.run({v.op.name: v for v in self.session.graph.get_collection("variables")})


@contextmanager
def opened(path):
    if path.is_dir() and (path / "saved_model.pb").exists():
        with _as_if_just_loaded(path) as model:
            yield model
    else:
        with loaded_session(path / "model.meta" if path.is_dir() else path) as (session, meta):
            yield InSession(session, meta)


def own(state):
    return {name: value for name, value in state.items() if not name.startswith("mprewrite/")}


def trained(path, steps=3, **batch):
    with opened(path) as model:
        return [model.step(**batch) for _ in range(steps)], model.state()


def assert_same(expected, actual, ignoring=()):
    assert expected.keys() == actual.keys()
    for name in expected.keys() - set(ignoring):
        np.testing.assert_array_equal(expected[name], actual[name], err_msg=name)


def assert_trains_alike(original, result, tolerance=0.03, **batch):
    (_, start), (_, expected), (_, actual) = trained(original, 0), trained(original, **batch), trained(result, **batch)
    assert any(np.any(expected[name] != start[name]) for name in start)
    for name in start:
        moved = np.linalg.norm(np.float64(expected[name]) - start[name])
        assert np.linalg.norm(np.float64(actual[name]) - expected[name]) <= tolerance * moved + 1e-7, name


def assert_skips(result, ignoring=(), **batch):
    with opened(result) as model:
        model.step()
        before = model.state()
        model.step(**(batch or {"y": POISON}))
        after = model.state()
    assert_same(own(before), own(after), ignoring)
    assert after["mprewrite/skipped_steps"] > before["mprewrite/skipped_steps"]
