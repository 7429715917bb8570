"""Attention that never holds more than a block of scores (after Dao and others, FlashAttention)."""

import math
from dataclasses import replace
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.attention_head import Group, Head, group_queries
from firebrick.compile.codegen.cpu.blocks import (
    Transposed,
)
from firebrick.compile.codegen.cpu.tiling import either
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.elementary import exp_nonpositive
from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.keys import finite, larger
from firebrick.compile.codegen.values import Index, Masked, Value, fma, select
from firebrick.compile.ir.kernel import AttentionGradients, AttentionOutput, Kernel
from firebrick.runtime.sizes import bound, ceil_div, limits, maximum

# The forward pass halves a group of more than so many queries, until it has so many groups.
SMALLER_GROUPS = (128, 48), (32, 8)


def output(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: AttentionOutput, unit: VectorUnit
) -> None:
    attention, width = main_op.attention, main_op.attention.value_width
    most = group_queries(attention.width, width, attention.query.dtype)
    fewest = limits(spec.size)[0] * bound(attention.queries)
    for queries, groups in SMALLER_GROUPS:
        while most > queries and fewest < groups * most:
            most //= 2
    head = Head(kernel, memories, attention, unit, most, (main_op.output, width))
    blocks, panel, scores, step = head.blocks, head.panel, head.scores, head.step
    values, weights = blocks.stack(head.block // step, width, words=True), head.words_down(scores)
    sums = blocks.stack(head.group_panels * panel, width)
    row_maxima, totals = (blocks.stack(head.group_panels, panel) for _ in range(2))
    corrections = blocks.stack(1, panel)

    def online_softmax(place: Index, seen: Index) -> None:
        """Turns scores into weights relative to the row max so far, and rescales the totals.

        It takes two keys at a time, so that their exponentials overlap in the pipeline.
        """
        old = row_maxima.read(place, 0, panel)
        with kernel.loop(0, seen, 2, carry=[old.joined(old)]) as (key, highest):
            highest.update([larger(scores.read(key, 0, 2 * panel), highest[0])])
        new = larger(*highest[0].halves())
        peak, empty = finite(new), kernel.constant(0, head.dtype, 2 * panel)
        with kernel.loop(0, seen, 2, carry=[empty]) as (key, added):
            two_rows = exp_nonpositive(scores.read(key, 0, 2 * panel) - peak.joined(peak))
            weights.write(key // step, 0, blocks.words_down(head.dropped(two_rows, key)))
            added.update([added[0] + two_rows])
        row_maxima.write(place, 0, new)
        corrections.write(0, 0, correction := exp_nonpositive(old - peak))
        total = fma(totals.read(place, 0, panel), correction, Value.__add__(*added[0].halves()))
        totals.write(place, 0, total)

    def corrected(new: Value, old: Value, query: Index) -> Value:
        return fma(old, corrections.read(0, query), new)

    groups = ceil_div(head.panels, head.group_panels)
    items = (*spec.shape, groups)
    for item in head.each_item(math.prod(items), spec.size, matmuls=2):
        current, following = (unravel(item + n, items) for n in (0, 1))
        length = head.start_group(
            (current[:-1], current[-1]), (following[:-1], following[-1]), groups
        )
        blocks.fill(sums, length, width, 0)
        blocks.fill(row_maxima, head.group_panels, panel, -math.inf)
        blocks.fill(totals, head.group_panels, panel, 0)
        for _ in head.each_block(head.visible):
            head.copy_block(blocks.copy_down, values, "value", width)
            for place, seen in head.scored_panels():
                online_softmax(place, seen)
                factors, so_far = (Transposed(weights), values), sums.below(place * panel)
                blocks.multiply(*factors, head.query_tiles(), blocks.words(seen), so_far, corrected)
        # A query that sees no key gives zeros, as in torch.
        blocks.fill(totals, head.group_panels, panel, lambda *at: _reciprocal(totals.read(*at)))
        results = main_op.output, attention.row_max, attention.reciprocal_sum
        result, row_max, reciprocal_sum = map(head.in_group, results)
        blocks.fill(result, length, width, lambda q, *at: sums.read(q, *at) * totals.read(0, q))
        blocks.fill(row_max, length, 1, lambda q, *_: finite(row_maxima.read(0, q)))
        blocks.fill(reciprocal_sum, length, 1, lambda q, *_: totals.read(0, q))


def _reciprocal(total: Value) -> Value:
    return select(total.eq(0), 0, 1 / total)


def gradients(
    kernel: Builder, memories: MemRefs, spec: Kernel, main_op: AttentionGradients, unit: VectorUnit
) -> None:
    attention = main_op.attention
    widths = width, value_width = attention.width, attention.value_width
    most = group_queries(*widths, attention.query.dtype)
    head = Head(kernel, memories, attention, unit, most, (main_op.query, width), main_op.output)
    blocks, panel, scores, step = head.blocks, head.panel, head.scores, head.step
    rows, value_words = head.group_panels * panel, value_width // step
    transposed = head.transposed_stack(value_width)
    queries, output_gradients = (blocks.stack(rows // step, x, words=True) for x in widths)
    values = blocks.stack(head.block, value_words, words=True)
    for_queries, pulls = blocks.stack(rows, width), blocks.stack(head.block + 1, panel)
    for_keys, for_values = (blocks.stack(head.block, x) for x in widths)
    # Both are multiplied along the queries, and the scores' gradients also along the keys.
    weights, score_gradients, down, keys = scores, pulls, head.words_down(pulls), head.keys
    if step > 1:
        weights, score_gradients = (
            replace(head.words_down(x), row_stride=panel // 2) for x in (scores, pulls)
        )
        keys = blocks.stack(head.block // 2, width, words=True)

    def differentiate(seen: Index) -> None:
        """Turns scores into weights, and `pulls`, the weights' gradients, into the scores'."""
        known = map(head.across, (attention.row_max, attention.reciprocal_sum, main_op.delta))
        row_max, reciprocal_sum, delta = (row.joined(row) for row in known)
        # Where one key has all the weight, the difference below would be nothing but rounding.
        scale = kernel.constant(attention.scale, head.dtype, 2 * panel)
        scale = select(reciprocal_sum.eq(1), 0, scale)
        pulls.write(seen, 0, kernel.constant(0, head.dtype, panel))
        for key in kernel.each(0, seen, 2):
            weight = exp_nonpositive(scores.read(key, 0, 2 * panel) - row_max) * reciprocal_sum
            if step > 1 and isinstance(own := head.own_lanes, Masked):
                # An odd last query shares its word with the padding.
                weight = select(own.mask.joined(own.mask), weight, 0)
            pull = head.dropped(pulls.read(key, 0, 2 * panel), key)
            weights.write(key, 0, blocks.words_along(head.dropped(weight, key)))
            gradient = weight * (pull - delta) * scale
            score_gradients.write(key, 0, blocks.words_along(gradient))
            if step > 1:
                down.write(key // 2, 0, blocks.words_down(gradient))

    def ahead(top: Index) -> None:
        for result, n in zip((main_op.key, main_op.value), widths, strict=True):
            head.prefetch_keys(head.in_block(result), n, top)
        batch, first = head.following
        head.prefetch_queries(head.matrix(main_op.output, batch).below(first), value_width, top)

    def add_panel(place: Index, seen: Index) -> None:
        right, tiles = transposed.below(place * value_words), head.key_tiles(seen, ahead)
        blocks.multiply(values, right, tiles, value_words, pulls, lambda new, *_: new)
        differentiate(seen)
        first, steps = place * (panel // step), blocks.words(head.own)
        for left, right, sums in (
            (weights, output_gradients, for_values),
            (score_gradients, queries, for_keys),
        ):
            blocks.multiply(left, right.below(first), head.key_tiles(seen), steps, sums)
        sums, steps = for_queries.below(place * panel), blocks.words(seen)
        blocks.multiply(Transposed(down), keys, head.query_tiles(), steps, sums)

    parts = spec.shape[-1]
    rounds = maximum(ceil_div(head.panels, parts * head.group_panels), 1)

    def group(item: Index, turn: Index) -> Group:
        """The parts of a head take its groups in turn. An item's last turn leads to the next."""
        batch = unravel(item + turn // rounds, spec.shape)
        return batch, turn % rounds * parts + batch[-1]

    for item in head.each_item(spec.size, math.prod(spec.shape[:-1]), matmuls=5):
        for turn in kernel.each(0, rounds):
            length = head.start_group(group(item, turn), group(item, turn + 1), rounds * parts)
            head.transpose(transposed, main_op.output, value_width)
            sources = map(head.in_group, (attention.query, main_op.output))
            for target, source, n in zip((queries, output_gradients), sources, widths, strict=True):
                blocks.copy_down(target, source, length, n)
            blocks.fill(for_queries, length, width, 0)
            # The first group also writes the zeros of the keys that it cannot see.
            is_first: Any = turn < 1
            for _ in head.each_block(either(is_first, attention.keys, head.visible)):
                blocks.copy_along(values, head.in_block(attention.value), head.count, value_width)
                if step > 1:
                    blocks.copy_down(keys, head.in_block(attention.key), head.count, width)
                results = map(head.in_block, (main_op.key, main_op.value))
                outputs = list(zip((for_keys, for_values), results, widths, strict=True))
                for sums, result, n in outputs:
                    for _ in kernel.when(is_first):
                        blocks.fill(sums, head.count, n, 0)
                    for _ in kernel.when(turn > 0):
                        blocks.fill(sums, head.count, n, result.read)
                for place, seen in head.scored_panels():
                    add_panel(place, seen)
                for sums, result, n in outputs:
                    blocks.fill(result, head.count, n, sums.read)
            blocks.fill(head.in_group(main_op.query), length, width, for_queries.read)
