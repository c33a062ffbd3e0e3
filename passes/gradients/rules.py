"""The guards' gradient functions. Each takes and returns one gradient for every tensor that its guard copies."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from functools import cache

from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import add_argument, add_result, new_function
from mprewrite.edit.gradient_guards import RULE_ATTR, as_guard
from mprewrite.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, STRING
from mprewrite.ir.graph import ARGUMENT, SCOPE, Value
from mprewrite.ir.model import Program
from mprewrite.ir.tensors import stated_shape

_LOST = (
    "A gradient through this float16 model does not fit float16. Take it inside mprewrite.function, which scales the "
    "loss, or use the original model. If the model is frozen, put tf.stop_gradient on its output."
)
_NO_SECOND = "This float16 model has no second derivative. Use the original model, or --weights float32."
# The norm that gradients enter with. A kernel's gradient sums a million terms, and must still stay below 65504.
_NORM = 16.0
_SMALLEST_SQUARES = 1e-36
_FAINTEST = 2.0**-18  # 64 of float16's smallest steps. Tensors that stay below this have lost their digits.
_MOST_ROUNDING = 0.02
_SHRINKAGE = 32  # What a gradient that cannot be scaled must be able to lose on its way through the layers.
_LARGEST_NORM = 1024.0  # Of such a gradient, so that it can grow as well.


class Kind(enum.Enum):
    SCALING = enum.auto()
    UNSCALING = enum.auto()
    CHECKING = enum.auto()


class Rules:
    """Makes the gradient functions of one model. Each costs time when it is loaded, so like guards share one."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._raiser = cache(_raiser)
        self._refusal = cache(lambda program: _refusal(_Rule(program, [FLOAT32], self._raiser)))

    def for_guard(self, kind: Kind, copied: Sequence[Value]) -> str:
        """Return the name of the gradient function for a guard that copies these tensors."""
        program, dtypes = copied[0].node.graph.program, tuple(value.dtype for value in copied)
        is_input = tuple(value.node.op == ARGUMENT for value in copied)
        # Saving a loaded model traces each function again, for the shapes of the first op that names it.
        shapes = tuple(value if (shape := stated_shape(value)) is None else shape for value in copied)
        key = program, kind, dtypes, is_input, shapes
        if key not in self._names:
            rule = _Rule(program, dtypes, self._raiser)
            rule.builder.node("NoOp").proto.attr[RULE_ATTR].b = True
            if kind is Kind.UNSCALING:
                results = _unscaled(rule, is_input, self._refusal(program))
            else:
                results = _scaled(rule) if kind is Kind.SCALING else _checked(rule)
            self._names[key] = rule.register(results)
        return self._names[key]


class _Rule:
    """A gradient function under construction, with an argument for each of these dtypes."""

    def __init__(self, program: Program, dtypes: Sequence[int], raiser: Callable[[Program, str], str]) -> None:
        self._raiser = raiser
        self.graph = new_function(program, f"__inference_{SCOPE}_gradient_rule")
        self.gradients = [add_argument(self.graph, f"gradient_{i}", dtype) for i, dtype in enumerate(dtypes)]
        self.builder = Builder(self.graph)
        self.op = self.builder.value
        self._numbers: dict[float, Value] = {}

    def number(self, number: float) -> Value:
        if number not in self._numbers:
            self._numbers[number] = self.builder.constant(number, FLOAT32)
        return self._numbers[number]

    def squares(self, values: Sequence[Value]) -> Value:
        return self.op("Mul", self.op("AddN", [self.op("L2Loss", value) for value in values]), self.number(2))

    def largest(self, values: Sequence[Value]) -> Value:
        """Return the largest magnitude in any of the tensors, or 0 if they are empty."""
        flat, axis = self.builder.constant([-1], INT32), self.builder.constant(0, INT32)
        rows = [self.builder.constant([0], FLOAT32), *(self.op("Reshape", each, flat) for each in values)]
        return self.op("Max", self.op("Abs", self.op("ConcatV2", rows, axis)), axis)

    def one_unless(self, fails: Value, message: str) -> Value:
        """Return 1, or raise the message. XLA cannot raise, and gives NaN."""
        call = self.op("PartitionedCall", [fails], Tout=[FLOAT32], f=self._raiser(self.graph.program, message))
        return self.op("StopGradient", call)

    def register(self, results: Sequence[Value]) -> str:
        """Finish the function, list it where the object loader looks for gradients, and return its name."""
        graph, meta = self.graph, self.graph.program.meta
        for result in results:
            add_result(graph, result)
        meta.graph_def.library.registered_gradients.add(gradient_func=graph.name, registered_op_type=graph.name)
        saved = meta.object_graph_def.concrete_functions[graph.name]
        call = saved.canonicalized_input_signature.tuple_value.values
        positional = call.add().tuple_value
        call.add().dict_value.SetInParent()
        for items in (positional, saved.output_signature.tuple_value):
            for gradient in self.gradients:
                spec = items.values.add().tensor_spec_value
                spec.dtype, spec.shape.unknown_rank = gradient.dtype, True
        return graph.name


def _scaled(rule: _Rule) -> list[Value]:
    """Bring the gradients to a norm that suits float16. The factor becomes the gradient of the last tensor, a token."""
    gradients, op = rule.gradients[:-1], rule.op
    squares = rule.squares(gradients)
    factor = op("Mul", op("Rsqrt", op("Maximum", squares, rule.number(_SMALLEST_SQUARES))), rule.number(_NORM))
    # Gradients that are all zero, or not finite, pass as they are. A negative token says so.
    is_usual = op("LogicalAnd", op("IsFinite", squares), op("Greater", rule.largest(gradients), rule.number(0)))
    token = op("StopGradient", op("Select", is_usual, factor, rule.number(-1)))
    factor = op("Abs", token)
    return [*(op("Mul", gradient, factor) for gradient in gradients), token]


def _unscaled(rule: _Rule, is_input: Sequence[bool], refusal: str) -> list[Value]:
    """Divide the gradients by the factor that the token brings. Those of inputs and of weights raise separately."""
    *gradients, token = rule.gradients
    results = {}
    for of_inputs in (True, False):
        group = [gradient for gradient, flag in zip(gradients, is_input, strict=False) if flag == of_inputs]
        widened = [rule.builder.cast(gradient, FLOAT32) for gradient in group]
        is_half = any(gradient.dtype == FLOAT16 for gradient in group)
        factor = _inverse_factor(rule, widened, token, is_half, may_be_zero=not of_inputs) if group else token
        for gradient, wide in zip(group, widened, strict=True):
            # A second backward pass would enter between the guards, without the factor.
            final = as_guard(rule.builder.node("Identity", rule.op("Mul", wide, factor)), refusal)
            results[gradient] = rule.builder.cast(final.output, gradient.dtype)
    return [*(results[gradient] for gradient in gradients), rule.op("Identity", token)]


def _inverse_factor(rule: _Rule, scaled: list[Value], token: Value, is_half: bool, may_be_zero: bool) -> Value:
    """Return what unscales these gradients, or raise if they did not survive float16, or would not fit it then."""
    op, largest, zero = rule.op, rule.largest(scaled), rule.number(0)
    least = op("Minimum", largest, op("RealDiv", largest, token)) if is_half else largest
    is_faint = op("Less", least, rule.number(_FAINTEST))
    is_faint = op("LogicalAnd", is_faint, op("Greater", largest, zero)) if may_be_zero else is_faint
    is_lost = op("LogicalOr", is_faint, op("LogicalNot", op("IsFinite", largest)))
    one = rule.one_unless(op("LogicalAnd", is_lost, op("Greater", token, zero)), _LOST)
    return op("StopGradient", op("RealDiv", one, op("Abs", token)))


def _checked(rule: _Rule) -> list[Value]:
    """Pass the gradients on as they are, and raise if they are too small or too large for float16."""
    gradients, op, cast = rule.gradients, rule.op, rule.builder.cast
    shrunk = [op("RealDiv", gradient, rule.number(_SHRINKAGE)) for gradient in gradients]
    errors = [op("Sub", cast(cast(each, FLOAT16), FLOAT32), each) for each in shrunk]
    allowed = op("Mul", rule.squares(shrunk), rule.number(_MOST_ROUNDING**2))
    is_large = op("Greater", rule.squares(gradients), rule.number(_LARGEST_NORM**2))
    one = rule.one_unless(op("LogicalOr", op("Greater", rule.squares(errors), allowed), is_large), _LOST)
    return [op("Mul", gradient, one) for gradient in gradients]


def _refusal(rule: _Rule) -> str:
    """Raise for any gradient but zeros. PreventGradient would raise as soon as a persistent tape recorded a call."""
    is_asked = rule.op("Greater", rule.largest(rule.gradients), rule.number(0))
    one = rule.one_unless(is_asked, _NO_SECOND)
    return rule.register([rule.op("Mul", rule.gradients[0], one)])


def _raiser(program: Program, message: str) -> str:
    """Add a function that asserts, and return its name.

    TensorFlow runs every Assert that it sees. One inside a stateless call is pruned if nothing asks for the gradient.
    """
    graph = new_function(program, f"__inference_{SCOPE}_gradient_check")
    assert graph.function is not None
    graph.function.attr["_noinline"].b = True
    builder, fails = Builder(graph), add_argument(graph, "fails", BOOL)
    check = builder.node("Assert", builder.value("LogicalNot", fails), [builder.constant(message, STRING)])
    numbers = (builder.constant(number, FLOAT32) for number in (math.nan, 1))
    add_result(graph, builder.after(builder.value("Select", fails, *numbers), check))
    return graph.name
