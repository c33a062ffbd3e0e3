import tensorflow as tf

from mprewrite.analysis.ties import Ties
from mprewrite.ir.dtypes import FLOAT32
from support.models import analysed, tensor


def ops_tied_to(found, name):
    ties = Ties(found.flow)
    leader = ties.leader(tensor(found, name).slot)
    return sorted(slot.node.op for slot in ties.tied_slots() if ties.leader(slot) == leader)


def test_plain_ops_are_free():
    ties = Ties(analysed(lambda x: tf.exp(x) + x).flow)
    assert (ties.tied_slots(), ties.fixed) == ([], {})


def test_call_is_tied_to_the_result_of_its_function():
    found = analysed(tf.function(lambda x: tf.exp(x), autograph=False))
    assert ops_tied_to(found, "PartitionedCall") == ["PartitionedCall", "_Retval"]
    assert not Ties(found.flow).fixed


def test_v1_loop_variable_has_one_dtype():
    found = analysed(lambda x: tf.while_loop(lambda _: True, tf.exp, [x]))
    assert ops_tied_to(found, "while/Enter") == ["Enter", "Exit", "Merge", "NextIteration", "Switch"]


def test_max_pool_is_tied_to_its_gradient():
    found = analysed(lambda x: tf.gradients(tf.nn.max_pool2d(x[None, ..., None], 2, 2, "SAME", name="pool"), x))
    assert ops_tied_to(found, "pool") == ["MaxPool", "MaxPoolGrad"]


def test_interface_of_a_dataset_function_is_fixed():
    fixed = Ties(analysed(lambda x: tf.data.Dataset.from_tensors(x).map(tf.exp)).flow).fixed
    assert sorted(slot.node.op for slot in fixed if slot.dtype == FLOAT32) == ["_Arg", "_Retval"]
