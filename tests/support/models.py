"""Tiny graphs as the IR holds them, for tests that call an analysis directly."""

import tensorflow as tf

from mprewrite.analysis.analyses import Analyses
from mprewrite.formats.reading import model_of
from mprewrite.ir.tensorflow_internals import MetaGraphDef
from support.graphs import v1, v1_graph


def model_from(graph_def):
    """Return the Model of a GraphDef, which stays as it is."""
    return model_of([MetaGraphDef(graph_def=graph_def)])


def analysed(build, old_control_flow=True):
    """Return the analyses of what `build` makes from a placeholder "x" of shape [4, 8], with its collections."""
    with v1_graph(old_control_flow):
        build(v1.placeholder(tf.float32, (4, 8), "x"))
        return Analyses(model_of([v1.train.export_meta_graph()]))


def tensor(analyses, name):
    return analyses.model.programs[0].main.find(name)


def node(analyses, name):
    return analyses.model.programs[0].main.nodes[name]


def names(items):
    """Return the sorted node names of some values, uses, dtype slots or nodes."""
    return sorted(getattr(item, "node", item).name for item in items)


def weight(name="w", shape=(8, 8), **settings):
    return v1.get_variable(name, shape, initializer=tf.zeros_initializer(), use_resource=True, **settings)


def loss_of(x, w):
    return tf.nn.l2_loss(tf.matmul(x, w, name="layer"), name="loss")


def descend(w, gradient, name="update"):
    return tf.raw_ops.ResourceApplyGradientDescent(var=w.handle, alpha=0.1, delta=gradient, name=name)
