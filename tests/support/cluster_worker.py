"""One task of a loopback cluster, in a process of its own."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
READS = {name: f"{name}/Read/ReadVariableOp:0" for name in ("w", "mprewrite/loss_scale", "mprewrite/skipped_steps")}


def serve(connection, cluster, job, index, graph=None):
    """Each request names one op of the serialized graph, and is answered with the variables."""
    v1.disable_eager_execution()
    config = v1.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"] if "ps" in cluster else [])
    config.experimental.collective_group_leader = "" if "ps" in cluster else "/job:worker/replica:0/task:0"
    server = tf.distribute.Server(cluster, job_name=job, task_index=index, config=config)
    if job == "ps":
        server.join()

    tf.graph_util.import_graph_def(v1.GraphDef.FromString(graph), name="")
    with v1.Session(server.target, config=config) as session:
        while True:
            target, factor = connection.recv()
            session.run(target, {"x:0": np.full((4, 8), index + 1.0), "factor:0": factor})
            connection.send({name: value.tolist() for name, value in session.run(READS).items()})
