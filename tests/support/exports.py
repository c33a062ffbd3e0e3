"""Exporting a Python function to ONNX, and running both on the same inputs."""

import numpy as np
import onnxruntime
import tensorflow as tf

from support.saved import convert


def exported(folder, function, specs, **options):
    """Save a function that returns a dict, and export it. Return the function as traced, the file and the report.

    `specs` gives each input a shape, or a shape and a dtype as a tuple.
    """
    signature = [tf.TensorSpec(*(s if isinstance(s, tuple) else (s,)), name=name) for name, s in specs.items()]
    module = tf.Module()
    module.serve = tf.function(function, signature, autograph=False)
    tf.saved_model.save(module, str(folder / "model"), module.serve)
    out, report = convert(folder / "model", folder / "out", on_virtual_gpu=False, onnx=True, **options)
    return module.serve, out / "model.onnx", report


def onnx_server(file):
    """Load a model once, and return a function that gives its outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 4, 3  # Several threads, so that a race would show.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(file, options)
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))


def assert_same(expected, actual, tolerance=1e-5):
    """Every output has the same shape and dtype, and is the same to within a share of its largest ordinary value."""
    for name, tensor in expected.items():
        array = np.asarray(tensor)
        largest = np.abs(array).max(initial=0, where=np.abs(array) < 1e9)
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        np.testing.assert_allclose(actual[name], array, 0, tolerance * largest, err_msg=name)
