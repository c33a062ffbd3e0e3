"""How time and memory grow with the number of samples. Usage: python streaming.py SCRATCH_DIR"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from measuring import measured

DIGITS = Path(__file__).parents[1] / "fixtures" / "digits"
COUNTS = (20_000, 200_000)
FORMS = ("samples.npy", "samples.csv", "samples.jsonl", "samples.tfrecord")


def write_samples(scratch):
    import numpy as np
    import tensorflow as tf

    images = np.load(DIGITS / "samples.npz")["image"]
    for count in COUNTS:
        folder = scratch / str(count)
        folder.mkdir(parents=True)
        many = np.resize(images, (count, *images.shape[1:]))
        rows = many.reshape(count, -1)
        np.save(folder / "samples.npy", many)
        header = ",".join(f"image_{i}" for i in range(rows.shape[1]))
        np.savetxt(folder / "samples.csv", rows, "%g", ",", header=header, comments="")
        with (folder / "samples.jsonl").open("w") as lines:
            lines.writelines(json.dumps({"image": image.tolist()}) + "\n" for image in many)
        with tf.io.TFRecordWriter(str(folder / "samples.tfrecord")) as records:
            for row in rows:
                example = tf.train.Example()
                example.features.feature["image"].float_list.value.extend(row)
                records.write(example.SerializeToString())


def main(scratch):
    subprocess.run([sys.executable, __file__, scratch, "write"], check=True, stderr=subprocess.DEVNULL)
    command = [sys.executable, "-m", "mprewrite", DIGITS / "model", "--dry-run", "--require", "verified"]
    for form in FORMS:
        costs = [measured([*command, "--samples", scratch / str(n) / form, "--batch-size", "64"]) for n in COUNTS]
        print(form, *(f"{cost.seconds:.0f} s, {cost.megabytes} MB" for cost in costs), sep=" | ", flush=True)
    for count in COUNTS:
        shutil.rmtree(scratch / str(count))


if __name__ == "__main__":
    (write_samples if sys.argv[2:] else main)(Path(sys.argv[1]))
