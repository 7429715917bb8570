"""A loop's backward pass: a loop in the other direction, over the carries that forward saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.loops.body_tracer import Iteration
from firebrick.export.torch_compat import no_function_modes


def repeat(
    iteration: Iteration, carry: Sequence[Tensor], xs: Sequence[Tensor], length: int, reverse: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Records the loop, differentiably. Returns the last carry and the stacked ys."""
    inputs = [*carry, *xs, *(outside for outside, _ in iteration.closed.values())]
    count = len(carry) + len(iteration.y)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        # As outputs, the kept carries pass on the gradients of a second backward pass.
        iteration.y = [*iteration.y, *iteration.carry]
        results = _Repeat.apply(iteration, length, reverse, *inputs)
    else:
        with torch.no_grad():
            results = iteration.loop(carry, xs, length, reverse)
    return results[: len(carry)], results[len(carry) : count]


class _Flow:
    """Which of a body's inputs and results depend on each other, over any number of iterations."""

    def __init__(self, iteration: Iteration, needs_gradient: Sequence[bool]) -> None:
        self.inputs = [
            *iteration.carry,
            *iteration.x,
            *(leaf for _, leaf in iteration.closed.values()),
        ]
        self.results = [*iteration.new_carry, *iteration.y]
        self._carried = range(len(iteration.carry))
        self._sources = [
            {number for number, leaf in enumerate(self.inputs) if id(leaf) in found}
            for found in map(iteration.leaves_behind, self.results)
        ]
        self._varying = {number for number, needed in enumerate(needs_gradient) if needed}
        for _ in self._carried:
            self._varying |= set(filter(self.varies, self._carried))

    def varies(self, result: int) -> bool:
        return not self._varying.isdisjoint(self._sources[result])

    def reached_from(self, results: Sequence[int]) -> list[int]:
        """The inputs that need a gradient, and get one from these results."""
        reached = set[int]().union(*(self._sources[result] for result in results))
        for _ in self._carried:
            reached.update(*(self._sources[n] for n in self._carried if n in reached))
        return sorted(reached & self._varying)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, iteration: Iteration, length: int, reverse: bool, *inputs: Tensor) -> Any:
        count = len(iteration.carry)
        carry, xs = inputs[:count], inputs[count : count + len(iteration.x)]
        ctx.iteration, ctx.length, ctx.reverse = iteration, length, reverse
        # A loop around this one would take the iteration's tensors for ones from outside.
        with no_function_modes():
            ctx.flow = flow = _Flow(iteration, ctx.needs_input_grad[3:])
            results = iteration.loop(carry, xs, length, reverse)
        ctx.save_for_backward(*results[len(results) - count :], *xs)
        ctx.mark_non_differentiable(*(r for n, r in enumerate(results) if not flow.varies(n)))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        forward, flow, count = ctx.iteration, ctx.flow, len(ctx.iteration.carry)
        given = {n: g for n, g in enumerate(gradients) if g is not None and flow.varies(n)}
        wanted = flow.reached_from(list(given))
        carried = sorted(n for n in {*wanted, *given} if n < count)
        stacked = [n for n in wanted if count <= n < count + len(forward.x)]
        summed = [n for n in wanted if n >= count + len(forward.x)]
        ys = [n for n in given if n >= count]
        if not wanted:
            return (None,) * (3 + len(flow.inputs))

        iteration = Iteration(forward)
        incoming = {
            n: iteration.input(flow.results[n].shape, flow.results[n].dtype) for n in carried
        }
        incoming |= {n: iteration.input(flow.results[n].shape, flow.results[n].dtype) for n in ys}
        totals = {n: iteration.input(flow.inputs[n].shape, flow.inputs[n].dtype) for n in summed}
        iteration.carry = [*(incoming[n] for n in carried), *totals.values()]
        iteration.x = [*forward.carry, *forward.x, *(incoming[n] for n in ys)]
        with iteration.recording():
            live = [n for n in incoming if flow.results[n].requires_grad]
            found = torch.autograd.grad(
                [flow.results[n] for n in live],
                [flow.inputs[n] for n in (*carried, *stacked, *summed)],
                [incoming[n] for n in live],
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            # A custom Function may give None, and a gradient may be a tensor from outside.
            local = {
                n: torch.zeros_like(flow.inputs[n]) if gradient is None else gradient.clone()
                for n, gradient in zip((*carried, *stacked, *summed), found, strict=True)
            }
            iteration.new_carry = [
                *(local[n] for n in carried),
                *(totals[n] + local[n] for n in summed),
            ]
            iteration.y = [local[n] for n in stacked]

        def zeros(number: int) -> Tensor:
            return torch.zeros(flow.inputs[number].shape, dtype=flow.inputs[number].dtype)

        start = [*(given[n] if n in given else zeros(n) for n in carried), *map(zeros, summed)]
        xs = [*ctx.saved_tensors, *(given[n] for n in ys)]
        last, rows = repeat(iteration, start, xs, ctx.length, not ctx.reverse)
        results = dict(zip((*carried, *summed, *stacked), (*last, *rows), strict=True))
        return (
            None,
            None,
            None,
            *(results[n] if n in wanted else None for n in range(len(flow.inputs))),
        )
