"""One task of a loopback cluster: python cluster_worker.py CLUSTER_JSON JOB INDEX [GRAPH]."""

import json
import sys

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
v1.disable_eager_execution()
cluster, job, index = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
config = v1.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"] if "ps" in cluster else [])
config.experimental.collective_group_leader = "" if "ps" in cluster else "/job:worker/replica:0/task:0"
server = tf.distribute.Server(cluster, job_name=job, task_index=index, config=config)
if job == "ps":
    server.join()

with open(sys.argv[4], "rb") as stream:
    tf.graph_util.import_graph_def(v1.GraphDef.FromString(stream.read()), name="")
reads = {name: f"{name}/Read/ReadVariableOp:0" for name in ("w", "mprewrite/loss_scale", "mprewrite/skipped_steps")}
with v1.Session(server.target, config=config) as session:
    for line in sys.stdin:  # Each line asks for one op, and is answered with the variables.
        target, factor = json.loads(line)
        session.run(target, {"x:0": np.full((4, 8), index + 1.0), "factor:0": factor})
        print(json.dumps({name: value.tolist() for name, value in session.run(reads).items()}), flush=True)
