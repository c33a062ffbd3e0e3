from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from mprewrite.passes.precision.cut import HALF, SINGLE, Cut

FREE = 6
vertices, costs = st.integers(0, FREE + 1), st.integers(0, 20)
tensors = st.tuples(vertices, st.lists(vertices, max_size=4), costs, costs)


@settings(max_examples=300)
@given(st.lists(costs, min_size=FREE, max_size=FREE), st.lists(tensors, max_size=10))
def test_cut_equals_brute_force(savings, edges):
    cut = Cut()
    free = [cut.new_vertex() for _ in savings]
    for vertex, saving in zip(free, savings, strict=True):
        cut.add_saving(vertex, saving)
    for edge in edges:
        cut.add_tensor(*edge)

    def cost(half):
        casts = sum(
            widening if producer in half else narrowing
            for producer, consumers, narrowing, widening in edges
            if any((consumer in half) != (producer in half) for consumer in consumers)
        )
        return casts + sum(saving for vertex, saving in zip(free, savings, strict=True) if vertex not in half), len(
            half
        )

    labellings = [
        {HALF, *(v for v, bit in zip(free, bits, strict=True) if bit)} for bits in product((0, 1), repeat=FREE)
    ]
    found = cut.half_vertices()
    assert SINGLE not in found
    assert cost(found & {HALF, *free}) == min(map(cost, labellings))
