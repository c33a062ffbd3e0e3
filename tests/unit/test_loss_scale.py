import json
import pickle

import keras
import pytest
import tensorflow as tf
import tf_keras

from mprewrite import LossScale, Options, UsageError
from mprewrite.options import chosen_loss_scale

DYNAMIC, FIXED = LossScale(initial_scale=512, growth_steps=7), LossScale(dynamic=False, initial_scale=128)
BARE_DYNAMIC = {
    "class_name": "DynamicLossScale",
    "config": {"initial_loss_scale": 512, "increment_period": 7, "multiplier": 2.0},
}
BARE_FIXED = {"class_name": "FixedLossScale", "config": {"loss_scale_value": 128}}


def wrapped(loss_scale):
    return {"class_name": "LossScaleOptimizer", "config": {"optimizer": {}, "loss_scale": loss_scale}}


def keras_2(**settings):
    return tf_keras.optimizers.serialize(
        tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(), **settings)
    )


def test_every_form_is_read(tmp_path):
    keras_3 = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 512, 7)
    forms = {
        DYNAMIC: [
            BARE_DYNAMIC,
            wrapped(BARE_DYNAMIC),
            keras_2(initial_scale=512, dynamic_growth_steps=7),
            keras.optimizers.serialize(keras_3),
            keras_3.get_config(),
        ],
        FIXED: [BARE_FIXED, wrapped(BARE_FIXED), keras_2(dynamic=False, initial_scale=128)],
    }
    for expected, configs in forms.items():
        for config in (*configs, expected.to_config()):
            text = "\ufeff" + json.dumps(config, indent=1, default=float).replace("\n", "\r\n")
            (tmp_path / "scale.json").write_bytes(text.encode())
            for given in (config, str(tmp_path / "scale.json")):
                assert chosen_loss_scale(Options(loss_scale=given)) == expected


def test_tensorflows_own_objects_are_read():
    scales = tf.compat.v1.mixed_precision
    for given, expected in ((scales.DynamicLossScale(512, 7), DYNAMIC), (scales.FixedLossScale(128), FIXED)):
        assert chosen_loss_scale(pickle.loads(pickle.dumps(Options(loss_scale=given)))) == expected
    for given in (scales.DynamicLossScale(multiplier=3), scales.DynamicLossScale, keras.optimizers.SGD()):
        with pytest.raises(UsageError):
            Options(loss_scale=given)


@pytest.mark.parametrize("minimum", [None, 1, 0.125])
def test_own_config_keeps_the_minimum(minimum):
    scale = LossScale(min_scale=minimum)
    assert LossScale.from_config(json.loads(json.dumps(scale.to_config()))) == scale


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"class_name": "DynamicLossScale", "config": {"multiplier": 3}}, "multiplier is 3"),
        (wrapped({"class_name": "OddScale", "config": {}}), "OddScale"),
        ({"class_name": "FixedLossScale", "config": {"loss_scale_value": -1}}, "-1"),
        ({"class_name": "FixedLossScale", "config": {"loss_scale_value": float("nan")}}, "nan"),
    ],
)
def test_bad_config_is_named(config, named):
    with pytest.raises(UsageError, match=named):
        Options(loss_scale=config)
