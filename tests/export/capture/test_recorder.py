"""The types that a trace records are those that eager torch gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from firebrick.export.trace.tracer import outputs, trace

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64, torch.complex64]
OPS = [torch.mul, torch.div, torch.eq, lambda a, b: torch.where(a != 0, b, 2.5)]


@st.composite
def operands(draw):
    """A tensor that broadcasts to [2, 3, 4], and the order of axes that gives it that shape."""
    shape = [draw(st.sampled_from([1, size])) for size in (2, 3, 4)][draw(st.integers(0, 3)) :]
    order = draw(st.permutations(range(len(shape))))
    stored = torch.ones([shape[axis] for axis in order], dtype=draw(st.sampled_from(DTYPES)))
    return stored, [order.index(axis) for axis in range(len(shape))]


def described(x):
    return (
        x.shape,
        x.dtype,
        [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(OPS), operands(), operands())
def test_a_pointwise_result_has_eagers_shape_dtype_and_strides(op, first, second):
    def run(a, b):
        return [op(a.permute(first[1]), b.permute(second[1]))]

    (node,) = outputs(trace(run, [first[0], second[0]]).graph)
    assert described(node.meta["val"]) == described(*run(first[0], second[0]))


def test_shapes_that_do_not_broadcast_raise():
    with pytest.raises(RuntimeError, match="broadcast"):
        trace(lambda a, b: [a + b], [torch.ones(3), torch.ones(4)])


def test_a_change_of_shape_in_place_leaves_earlier_nodes_as_they_were():
    graph = trace(lambda x: [x.exp().t_()], [torch.ones(2, 3)]).graph
    assert [node.meta["val"].shape for node in list(graph.nodes)[:3]] == [(2, 3), (2, 3), (3, 2)]
