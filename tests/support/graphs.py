"""Top-level graphs, rewritten in memory and run in a session."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

import mprewrite
from support.virtual_gpu import assert_fits_a_gpu

v1 = tf.compat.v1
HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv2D")


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def dense(x, width=8, name=None, scale=1.0, seed=0):
    rows = x.shape[-1]
    return tf.matmul(x, normal(rows, width, seed=seed, scale=scale / rows**0.5), name=name)


def error(expected, actual):
    assert np.isfinite(actual).all()
    return np.abs(np.float64(expected) - actual).max() / max(np.abs(expected).max(), 1e-30)


@contextmanager
def v1_graph(old_control_flow=True):
    was_new = v1.control_flow_v2_enabled()
    (v1.disable_control_flow_v2 if old_control_flow else v1.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        (v1.enable_control_flow_v2 if was_new else v1.disable_control_flow_v2)()


def graph_of(build, old_control_flow=True, **inputs):
    """`build` gets a placeholder for each input, and its result is named "y"."""
    with v1_graph(old_control_flow) as graph:
        placeholders = {name: v1.placeholder(a.dtype, (None, *a.shape[1:]), name) for name, a in inputs.items()}
        tf.identity(build(**placeholders), name="y")
    return graph.as_graph_def()


@contextmanager
def session_on(graph_def, soft_placement=True):
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(allow_soft_placement=soft_placement)) as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        if any(node.name == "init" for node in graph_def.node):
            session.run("init")
        yield session


def run(graph_def, fetches="y:0", **inputs):
    with session_on(graph_def) as session:
        return session.run(fetches, {f"{name}:0": array for name, array in inputs.items()})


def all_nodes(graph_def):
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def matmul_dtypes(graph_def):
    return [tf.as_dtype(n.attr["T"].type).name for n in all_nodes(graph_def) if n.op.startswith(HEAVY)]


@dataclass
class Rewritten:
    before: object
    after: object
    report: mprewrite.Report
    inputs: dict

    def error(self, fetch="y:0"):
        expected, actual = run(self.before, fetch, **self.inputs), run(self.after, fetch, **self.inputs)
        assert (expected.dtype, expected.shape) == (actual.dtype, actual.shape)
        return error(expected, actual)

    def decision(self, name):
        return next(decision for decision in self.report.decisions if decision.node == name)

    def dtype(self, name):
        return self.decision(name).dtype

    @property
    def matmuls(self):
        return matmul_dtypes(self.after)


def rewritten(build, inputs=None, old_control_flow=True, **options):
    inputs = {"x": normal(4, 8)} if inputs is None else inputs
    before = graph_of(build, old_control_flow, **inputs)
    after, report = mprewrite.rewrite_graph(before, mprewrite.Options(**{"verify": False, **options}))
    assert_fits_a_gpu(after)
    return Rewritten(before, after, report, inputs)


def findings(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]
