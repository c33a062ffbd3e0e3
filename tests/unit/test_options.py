"""Options checks what Python callers give as strictly as a config file."""

from dataclasses import FrozenInstanceError, fields, replace

import numpy as np
import pytest

from mprewrite import Options, UsageError


def test_numpy_values_and_any_iterable_are_taken():
    given = Options(
        batch_size=np.int64(8),
        tolerance=np.float32(0.5),
        onnx=np.True_,
        growth_steps=1e3,
        pixel_range=np.array([-1, 1]),
        columns=np.array(["a", "b"]),
        keep_float32=(name for name in ["Exp"]),
        outputs="y",
        metrics=None,
    )
    plain = {"batch_size": 8, "tolerance": 0.5, "onnx": True, "growth_steps": 1000, "pixel_range": (-1, 1)}
    assert given == replace(given) == Options(**plain, columns="a,b", keep_float32=["Exp"], outputs=["y"])
    assert (type(given.batch_size), given.outputs) == (int, ("y",))
    with pytest.raises(FrozenInstanceError):
        given.dtype = "bfloat16"


@pytest.mark.parametrize(
    ("given", "saying"),
    [
        ({"verify": "false"}, "verify is 'false'. Give true or false"),
        ({"dtype": "float16\n"}, "--dtype is .* Give one of float16, bfloat16, float32"),
        ({"target": None}, "--target is None"),
        ({"batch_size": True}, "--batch-size is True"),
        ({"tolerance": float("nan")}, "--tolerance is nan"),
        ({"tolerance": float("inf")}, "--tolerance is inf"),
        ({"min_half_share": 90}, "from 0 to 1"),
        ({"inputs": [1]}, "inputs is 1. Give text"),
        ({"pixel_range": (1, 0)}, "black and white"),
        ({"pixel_range": 255}, "black and white"),
        ({"loss_scale": True}, "Give dynamic, none, a number or a JSON file"),
        ({"loss_scale": "absent.json"}, "No such file"),
        ({"dtype": "float32", "loss_scale": 8}, "Loss scaling needs half"),
    ],
)
def test_wrong_value_is_named(given, saying):
    with pytest.raises(UsageError, match=saying):
        Options(**given)


@pytest.mark.parametrize("name", [item.name for item in fields(Options) if item.name != "samples"])
def test_every_option_is_checked(name):
    with pytest.raises(UsageError, match=name.replace("_", ".")):
        Options(**{name: object()})
