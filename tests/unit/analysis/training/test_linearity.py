import pytest
import tensorflow as tf

from mprewrite.analysis.training.linearity import Linearity, linearity
from support.models import analysed, node

raw = tf.raw_ops
CASES = {
    "sum": (lambda x: tf.add_n([x, x, x], name="y"), Linearity((0, 1, 2), is_product=False)),
    "reshape": (lambda x: tf.reshape(x, [-1], name="y"), Linearity((0,), is_product=False)),
    "select": (lambda x: tf.where(x > 0, x, x, name="y"), Linearity((1, 2), is_product=False)),
    "cast to half": (lambda x: tf.cast(x, tf.float16, name="y"), Linearity((0,), is_product=False)),
    "matmul": (lambda x: tf.matmul(x, x, True, name="y"), Linearity((0, 1), is_product=True)),
    "division": (lambda x: raw.RealDiv(x=x, y=x, name="y"), Linearity((0,), is_product=True)),
    "relu's gradient": (lambda x: raw.ReluGrad(gradients=x, features=x, name="y"), Linearity((0,), is_product=True)),
    "tanh's gradient": (lambda x: raw.TanhGrad(y=x, dy=x, name="y"), Linearity((1,), is_product=True)),
    "square": (lambda x: tf.square(x, name="y"), None),
    "clipping": (lambda x: tf.minimum(x, 1.0, name="y"), None),
    "cast to an integer": (lambda x: tf.cast(x, tf.int32, name="y"), None),
}


@pytest.mark.parametrize("case", CASES)
def test_linear_operands(case):
    build, expected = CASES[case]
    assert linearity(node(analysed(build), "y")) == expected
