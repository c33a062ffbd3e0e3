"""A model's arithmetic as one graph of terms, in which different spellings of a computation look alike.

A call is replaced by its function's body, so each call site has terms of its own. Ops that combine simpler ones are
taken apart: `a - b` is `a + (-b)`, `a / b` is `a * b**-1`, and a clip is a maximum and a minimum.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.marks import BOUNDED_ATTR
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.ir.calls import callees, first_argument
from mprewrite.ir.dtypes import DIFFERENTIABLE
from mprewrite.ir.frames import topological_order
from mprewrite.ir.graph import ARGUMENT, RESULT, Graph, Node, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Math, Tag

COMPOSITE = frozenset({Math.SUBTRACT, Math.DIVIDE, Math.SQUARED_DIFFERENCE, Math.CLIP, Math.NORM})

_READS_NO_NUMBERS = (Math.SHAPE, Math.SEQUENCE, Math.RANDOM)
_LOOP_PLUMBING = ops.V1_CONTROL_FLOW | ops.CONTAINER_OPS
_LATE_OPERANDS = ops.MERGES | ops.tagged(Tag.POP)
# Calls nested n deep can have 2**n sites, so past this many terms a function's calls share one set.
_MOST_TERMS = 100_000


@dataclass(eq=False, slots=True)
class Term:
    """One tensor at one call site, or one step within the op that makes it."""

    index: int  # A term comes after its operands, except round a loop.
    value: Value
    math: Math
    operands: list[Term]
    body: Body
    exponent: float | None = None
    is_step: bool = False  # Whether it lies within its op, and so is no tensor.
    is_input: bool = False
    is_output: bool = False
    is_carried: bool = False  # Whether a loop passes it from one iteration to the next.
    readers: list[Term] = field(default_factory=list)

    @property
    def node(self) -> Node:
        return self.value.node

    @property
    def variables(self) -> list[Variable]:
        """The variables that it may be read from."""
        return self.body.variables_at(self.node.inputs[0] if self.node.op in ops.RESOURCE_READS else self.value)

    @property
    def original(self) -> Term | None:
        """The one term whose elements it passes on, perhaps rearranged, if there is one."""
        if self.math not in (Math.COPY, Math.CAST, Math.JOIN) or self.is_input:
            return None
        operands = [each for each in self.operands if not (self.is_carried and each._repeats(self))]
        return operands[0] if len(operands) == 1 and operands[0].index < self.index else None

    def copies(self) -> list[Term]:
        """Return it, the term that it passes on, and so on back to the first to hold those elements."""
        return list(closure([self], lambda term: filter(None, [term.original])))

    def _repeats(self, carried: Term) -> bool:
        """Return whether it is the carried term, as a loop passes an invariant on to itself."""
        term: Term | None = self
        while term and term.index > carried.index:
            term = term.original
        return term is carried

    def operand_at(self, position: int) -> Term | None:
        """Return the term for one input of its node, if that input holds floats."""
        return self.body.terms.get(self.node.inputs[position]) if position < len(self.node.inputs) else None

    def __repr__(self) -> str:
        return f"<{self.math.name} {self.value.name}>"


@dataclass(eq=False)
class Body:
    """One graph as one call site runs it."""

    graph: Graph
    use: VariableUse
    call: tuple[Node, Body] | None = None  # Its first call site, unless users call it.
    terms: dict[Value, Term] = field(default_factory=dict)
    passed: dict[Value, list[Variable]] = field(default_factory=dict)  # The variables that this site hands in.

    def variables_at(self, handle: Value) -> list[Variable]:
        return self.passed.get(handle) or self.use.variables_at.get(handle, [])

    def of(self, values: Iterable[Value]) -> list[Term]:
        return [self.terms[value] for value in values if value in self.terms]


def find_terms(flow: Flow, use: VariableUse) -> list[Term]:
    """Return the terms of everything that users can run."""
    return _Expansion(flow, use).terms


def leading_to(ends: Iterable[Term], among: Container[Term]) -> dict[Term, None]:
    """Return the ends, and the terms that reach one without leaving `among`."""
    return closure(ends, lambda term: [operand for operand in term.operands if operand in among])


def _is_loose_end(value: Value) -> bool:
    """Return whether a graph without signatures makes it for its caller. A loop leaves much else unread."""
    return not (value.uses or value.index or value.node.op in _LOOP_PLUMBING)


class _Expansion:
    def __init__(self, flow: Flow, use: VariableUse) -> None:
        self._flow, self._use, self._order = flow, use, cache(topological_order)
        self.terms: list[Term] = []
        self._shared: dict[Graph, Body] = {}
        self._fed = flow.model.fed_values()
        self._fetched = {value for program in flow.model.programs for value in program.fetched_values()}
        live = flow.live_graphs
        for graph in live:
            if not any(site.graph in live for site in flow.sites.get(graph, [])):
                self._expand(Body(graph, use), None)
        for term in self.terms:
            for operand in term.operands:
                operand.readers.append(term)

    def _add(self, value: Value, math: Math, operands: Sequence[Term], body: Body) -> Term:
        term = body.terms[value] = Term(len(self.terms), value, math, list(operands), body)
        self.terms.append(term)
        return term

    def _expand(self, body: Body, arguments: Sequence[Term | None] | None) -> Body:
        """Make the terms of one run of a graph. Without `arguments`, it is users who call it."""
        graph = body.graph
        for position, node in enumerate(graph.arguments):
            if node.output.dtype in DIFFERENTIABLE:
                given = list(filter(None, arguments[position : position + 1])) if arguments else []
                self._add(node.output, Math.JOIN, given, body).is_input = arguments is None
        for node in self._order(graph):
            if node.op in (ARGUMENT, RESULT):
                continue
            if graph.program.functions and callees(node):
                self._call(node, body)
            else:
                self._compute(node, body)
        for node in (node for node in self._order(graph) if node.op in _LATE_OPERANDS and node.output in body.terms):
            term = body.terms[node.output]
            term.operands = body.of(use.value for use in self._flow.sources(node.output))
            term.is_carried = any(operand.node.op in ops.NEXT_ITERATIONS for operand in term.operands)
        for term in body.of(self._outputs(body)):
            term.is_output = True
        return body

    def _outputs(self, body: Body) -> Iterable[Value]:
        if body.graph.is_top_level:
            return self._fetched or filter(_is_loose_end, body.terms)
        return [result.inputs[0] for result in body.graph.results if self._flow.is_public(body.graph)]

    def _call(self, call: Node, body: Body) -> None:
        passed = call.inputs[first_argument(call) :]
        arguments = [body.terms.get(value) for value in passed]
        bodies = [self._enter(function, arguments, call, body) for function in callees(call)]
        returning = bodies[-1:] if call.op in ops.LOOPS else bodies
        for value in (value for value in call.outputs if value.dtype in DIFFERENTIABLE):
            results = [term for each in returning for term in each.of(each.graph.results[value.index].inputs)]
            if call.op in ops.LOOPS:
                for each in bodies:
                    carried = each.terms[each.graph.arguments[value.index].output]
                    carried.operands, carried.is_carried = carried.operands + results, True
                results = body.of([passed[value.index]]) + results
            self._add(value, Math.JOIN, results, body)

    def _enter(self, function: Graph, arguments: list[Term | None], call: Node, caller: Body) -> Body:
        if body := self._shared.get(function):
            body.passed.clear()
            for node, given in zip(function.arguments, arguments, strict=False):
                if given and node.output in body.terms:
                    body.terms[node.output].operands.append(given)
            return body
        body, passed = Body(function, self._use, (call, caller)), call.inputs[first_argument(call) :]
        body.passed = {n.output: caller.variables_at(v) for n, v in zip(function.arguments, passed, strict=False)}
        if len(self.terms) > _MOST_TERMS:
            self._shared[function] = body
        return self._expand(body, arguments)

    def _compute(self, node: Node, body: Body) -> None:
        op = ops.record(node.op)
        operands = [] if op.math in _READS_NO_NUMBERS else body.of(node.inputs)
        # An op that gives no floats still makes demands of those that it reads.
        outputs = [value for value in node.outputs if value.dtype in DIFFERENTIABLE] or node.outputs[: bool(operands)]
        for value in outputs:
            if BOUNDED_ATTR in node.proto.attr:
                term = self._add(value, Math.SATURATE, operands, body)
            elif op.math in COMPOSITE and len(operands) == (1 if op.math is Math.NORM else len(node.inputs)):
                term = self._take_apart(value, op.math, operands, body)
            else:
                own = body.of([node.inputs[value.index]]) if node.op == "IdentityN" else operands
                term = self._add(value, Math.OTHER if op.math in COMPOSITE else op.math, own, body)
                term.exponent = op.exponent
            term.is_input = node.op in ops.PLACEHOLDERS or value in self._fed
            if value.dtype not in DIFFERENTIABLE:
                del body.terms[value]

    def _take_apart(self, value: Value, math: Math, operands: list[Term], body: Body) -> Term:
        def step(math: Math, *operands: Term, exponent: float | None = None) -> Term:
            term = self._add(value, math, operands, body)
            term.exponent, term.is_step = exponent, True
            return term

        first, last, root = operands[0], operands[-1], ops.record(value.node.op).exponent
        if math is Math.DIVIDE:
            result = step(Math.MULTIPLY, first, step(Math.POWER, last, exponent=-1))
        elif math is Math.CLIP:
            result = step(Math.MAXIMUM, step(Math.MINIMUM, first, last), operands[1])
        elif math is Math.NORM:
            result = step(Math.POWER, step(Math.SUM, step(Math.POWER, first, exponent=2)), exponent=root)
        else:
            result = step(Math.ADD, first, step(Math.NEGATE, last))
            result = result if math is Math.SUBTRACT else step(Math.POWER, result, exponent=2)
        result.is_step = False
        return result
