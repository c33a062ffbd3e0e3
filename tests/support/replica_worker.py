"""Train under a tf.distribute strategy, in a process of its own.

With a TF_CONFIG this is one of two workers. Without, it has two logical devices, which only a new process can ask for.
"""

import json
import os

import keras
import numpy as np
import tensorflow as tf

from support.live import compiled, dense, mixed, values
from support.trainers import Net, X, Y

HALF_POISON = np.concatenate([Y[:-1], Y[-1:] * np.inf])  # Only the second replica sees the last row.


def make_strategy(config):
    if config:
        os.environ["TF_CONFIG"] = json.dumps(config)
        return tf.distribute.MultiWorkerMirroredStrategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def outcome(strategy, weights, step):
    copies = zip(*(values(strategy.experimental_local_results(weight)) for weight in weights), strict=True)
    state = [float(step.loss_scale), int(step.skipped_steps), step.report.half_matmuls == step.report.matmuls]
    return {"replicas": [[weight.tolist() for weight in copy] for copy in copies], "state": state}


def run_steps(strategy):
    """Take three steps and a bad one, each replica on its half of the batch."""
    with strategy.scope():
        net, optimizer = Net(), keras.optimizers.SGD(0.1)

    def in_replica(x, y):
        # The replica that overflows hides that from the all-reduce, which is the hardest case.
        gradients = [tf.where(tf.math.is_finite(each), each / 2, 0.0) for each in net.gradients(x, y)[1]]
        optimizer.apply_gradients(zip(gradients, net.weights, strict=True))

    def shard(array):
        halves = tf.split(array, 2)
        return strategy.experimental_distribute_values_from_function(lambda at: halves[at.replica_id_in_sync_group])

    step = mixed(lambda x, y: strategy.run(in_replica, (x, y)), initial_scale=1024)
    for y in (Y, HALF_POISON, Y, Y):
        step(shard(X), shard(y))
    return outcome(strategy, net.weights, step)


def fit(strategy):
    with strategy.scope():
        model = compiled(keras, dense)
    model.train_step = mixed(model.train_step, initial_scale=1024)
    model.fit(np.tile(X, (4, 1)), np.concatenate([Y, HALF_POISON, Y, Y]), len(X), shuffle=False, verbose=0)
    return outcome(strategy, [weight.value for weight in model.weights], model.train_step)


def train(connection, config):
    strategy = make_strategy(config)
    outcomes = {"run": run_steps(strategy)}
    connection.send(outcomes if config else {**outcomes, "fit": fit(strategy)})
