"""A Keras 3 LSTM or GRU is saved both as a loop and for cuDNN, and both compute what Keras does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from mprewrite.frontends.keras import recurrent
from mprewrite.frontends.keras.tracing import save_keras_model
from support.compiled import compiled_ops
from support.cudnn import cudnn_rnn
from support.graphs import all_nodes, error, findings, normal
from support.saved import convert, meta_graph, serve_object, serve_session
from support.virtual_gpu import cudnn_dtypes

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

X = normal(3, 5, 4)
RIGHT_PADDED = np.arange(5) < np.array([[5], [2], [1]])
OTHER_MASKS = [RIGHT_PADDED[:, ::-1], RIGHT_PADDED & [[True], [False], [True]], np.tile(np.arange(5) != 2, (3, 1))]


def model_of(layer, is_masked=False, batch_size=None, call=lambda layer, x, **given: layer(x, **given)):
    """Return a model with random weights. Its biases are random too, so that their order shows."""
    x, mask = keras.Input((5, 4), batch_size, name="x"), keras.Input((5,), batch_size, "bool", name="mask")
    model = keras.Model([x, mask], call(layer, x, mask=mask)) if is_masked else keras.Model(x, call(layer, x))
    model.set_weights([normal(*each.shape, seed=i, scale=0.4) for i, each in enumerate(model.get_weights())])
    return model


@pytest.fixture
def as_on_a_gpu(monkeypatch, tmp_path):
    """Return a function that saves a model and loads it with the cuDNN forms swapped in, and with cuDNN emulated."""
    member, runs = recurrent._member, []

    def counted(**arguments):
        with tf.control_dependencies([tf.print("cuDNN")]):
            runs.append(arguments["rnn_mode"])
            return cudnn_rnn(**arguments | {"input": tf.identity(arguments["input"])})

    def load(model):
        save_keras_model(model, tmp_path)
        assert runs
        return tf.saved_model.load(str(tmp_path))

    other = {"CPU": "GPU", "GPU": "CPU"}
    monkeypatch.setattr(
        recurrent, "_member", lambda form, name, device: member(form, f"{name}_{id(runs)}", other[device])
    )
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", counted)
    return load


def assert_alike(expected, actual):
    for pair in zip(tf.nest.flatten(expected), tf.nest.flatten(actual), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def with_initial_state(layer, x, **given):
    count = 2 if isinstance(layer, layers.LSTM) else 1
    return layer(x, initial_state=[x[:, i, :3] for i in range(count)], **given)


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize("zero_output_for_mask", [False, True])
@pytest.mark.parametrize("return_sequences", [True, False])
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_cudnn_takes_right_padding_and_the_loop_any_other_mask(
    as_on_a_gpu, capfd, kind, go_backwards, return_sequences, zero_output_for_mask
):
    settings = {"go_backwards": go_backwards, "zero_output_for_mask": zero_output_for_mask}
    layer = kind(3, return_sequences=return_sequences, return_state=True, **settings)
    model = model_of(layer, is_masked=True, call=with_initial_state)
    loaded = as_on_a_gpu(model)
    for mask in (RIGHT_PADDED, *OTHER_MASKS):
        assert_alike(model([X, mask]), loaded.serve([X, mask]))
        assert ("cuDNN" in capfd.readouterr().err) == (mask is RIGHT_PADDED)


def stacked():
    return keras.Sequential([layers.GRU(3, return_sequences=True, dropout=0.5), layers.LSTM(2, go_backwards=True)])


UNMASKED = {
    "stacked": stacked,
    "bidirectional": lambda: layers.Bidirectional(layers.GRU(3, return_sequences=True, return_state=True)),
    "stateful": lambda: layers.LSTM(3, stateful=True),
    "cuDNN or nothing": lambda: layers.LSTM(3, use_cudnn=True),
}


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("name", UNMASKED)
def test_cudnn_computes_what_keras_does(as_on_a_gpu, capfd, name):
    model = model_of(layer := UNMASKED[name](), batch_size=3)
    loaded = as_on_a_gpu(model)
    if getattr(layer, "use_cudnn", None) is True:
        layer.use_cudnn = False
    for _ in range(2):
        assert_alike(model(X), loaded.serve(X))
    assert "cuDNN" in capfd.readouterr().err


def test_a_session_swaps_the_forms_of_a_result_too(as_on_a_gpu, capfd, tmp_path):
    model = model_of(layers.LSTM(3), batch_size=3)  # Its initial states are constants, and its last ones are unused.
    out, _ = convert(model, tmp_path / "out", on_virtual_gpu=False)
    assert error(model(X), serve_session(out, x=X)) < 0.01 and "cuDNN" in capfd.readouterr().err


@pytest.mark.slow
def test_a_masked_bidirectional_layer_computes_what_keras_does(as_on_a_gpu):
    model = model_of(layers.Bidirectional(layers.LSTM(3, return_sequences=True)), is_masked=True)
    loaded = as_on_a_gpu(model)
    for mask in (RIGHT_PADDED, OTHER_MASKS[0]):
        assert_alike(model([X, mask]), loaded.serve([X, mask]))


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(3, activation="relu"),
        lambda: layers.LSTM(3, recurrent_activation="hard_sigmoid"),
        lambda: layers.LSTM(3, use_bias=False),
        lambda: layers.LSTM(3, unroll=True),
        lambda: layers.LSTM(3, recurrent_dropout=0.1),
        lambda: layers.LSTM(3, use_cudnn=False),
        lambda: layers.Bidirectional(layers.GRU(3, use_cudnn=False)),
        lambda: layers.GRU(3, reset_after=False),
        lambda: layers.RNN(layers.LSTMCell(3)),
    ],
)
def test_a_layer_that_keras_keeps_from_cudnn_stays_a_loop(tmp_path, make):
    save_keras_model(model_of(make()), tmp_path)
    assert b"Cudnn" not in (tmp_path / "saved_model.pb").read_bytes()


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("make", "is_masked", "count"),
    [
        (stacked, False, 2),
        (lambda: layers.Bidirectional(layers.LSTM(3, return_sequences=True)), True, 2),
        (lambda: layers.GRU(3, dtype="mixed_float16"), False, 1),
    ],
)
def test_a_gpu_runs_cudnn_in_half_and_a_cpu_the_loop(tmp_path, make, is_masked, count):
    model, inputs = model_of(make(), is_masked), {"x": X, "mask": RIGHT_PADDED} if is_masked else {"x": X}
    out, report = convert(model, tmp_path, verify=True)
    assert cudnn_dtypes(meta_graph(out)) == [("CudnnRNN", "float16")] * count
    assert report.verdict == "probed" and report.half_work_share == 1 and not findings(report, "warning")
    expected = model(list(inputs.values()) if is_masked else X)
    assert all(error(expected, serve(out, **inputs)) < 0.01 for serve in (serve_object, serve_session))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "keeping_gate"), [(layers.LSTM, 1), (layers.GRU, 0)])
def test_a_layer_with_a_long_memory_stays_float32_in_cudnn(tmp_path, kind, keeping_gate):
    model = model_of(layer := kind(3), is_masked=True)
    kernel, recurrent_kernel, bias = layer.get_weights()
    bias.reshape(-1, 3)[keeping_gate] = 7
    layer.set_weights([kernel, recurrent_kernel, bias])
    assert cudnn_dtypes(meta_graph(convert(model, tmp_path)[0])) == [("CudnnRNN", "float32")]


@pytest.mark.slow
def test_a_gpu_on_the_converting_machine_changes_nothing(tmp_path, monkeypatch):
    model, found = model_of(layers.Bidirectional(layers.LSTM(3))), []
    for has_gpu in (False, True):
        monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda answer=has_gpu: answer)
        save_keras_model(model, tmp_path / str(has_gpu))
        found.append(sorted(node.op for node in all_nodes(meta_graph(tmp_path / str(has_gpu)).graph_def)))
    assert found[0] == found[1]
    assert model.layers[-1].forward_layer.use_cudnn == "auto" and "inner_loop" not in vars(
        model.layers[-1].forward_layer
    )


@pytest.mark.slow
def test_a_result_is_exported_compiled_and_differentiated(tmp_path):
    model = model_of(keras.Sequential([layers.LSTM(3), layers.Dense(2)]))
    out, report = convert(model, tmp_path, verify=True, onnx=True, xla=True)
    assert findings(report, "checked") and compiled_ops(meta_graph(out).graph_def)["MatMul"] == 3
    assert cudnn_dtypes(meta_graph(out)) == [("CudnnRNN", "float16")]
    x, found = tf.constant(X), []
    for call in (model, (loaded := tf.saved_model.load(str(out))).serve):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(call(x))
        found.append(tape.gradient(loss, x))
    assert loaded and error(*found) < 0.02
