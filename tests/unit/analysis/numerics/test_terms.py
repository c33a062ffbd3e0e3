import tensorflow as tf

from mprewrite.analysis.numerics import terms
from mprewrite.analysis.numerics.estimates import Trait
from support.graphs import dense
from support.numerics import analyzed


def spelled(term):
    return (term.math.name, *map(spelled, term.operands)) if term.operands else term.node.name


def test_subtraction_and_division_are_taken_apart():
    result = analyzed(lambda x: tf.divide(x - x, x, name="end")).named["end"]
    assert spelled(result) == ("MULTIPLY", ("ADD", "x", ("NEGATE", "x")), ("POWER", "x"))


def test_each_call_has_terms_of_its_own():
    product = tf.function(lambda a, b: tf.multiply(a, b, name="product"))
    found = analyzed(lambda x: product(h := dense(x), h) + product(h, dense(x, seed=1)))
    assert [found.ranges[term].degree for term in found.terms if term.node.name == "product"] == [2, 1]


def test_deeply_nested_calls_share_terms_past_the_limit(monkeypatch):
    def nested(depth):
        inner = nested(depth - 1) if depth else tf.nn.relu
        return tf.function(lambda h: inner(inner(h)), autograph=False)

    monkeypatch.setattr(terms, "_MOST_TERMS", 200)
    found = analyzed(lambda x: nested(8)(tf.square(dense(x))))
    assert len(found.terms) < 400 and found.y.has(Trait.SQUARE)


def test_only_what_a_caller_would_fetch_is_an_output():
    found = analyzed(lambda x: tf.while_loop(lambda i, a, b: i < 2, lambda i, a, b: (i + 1, b, a), (0, x, x))[1])
    assert [term.node.name for term in found.terms if term.is_output] == ["y"]
