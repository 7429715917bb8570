"""Attention over a cache, of which a call reads only as much as its arguments say."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.ops.autocast import may_round
from firebrick.export.ops.primitives import primitive

_EAGER_QUERIES = 256  # at a time, so that eager's scores stay small


@primitive(
    "(Tensor query, Tensor key, Tensor value, Tensor count, Tensor? past_key, Tensor? past_value, "
    "Tensor? position, float scale, int? window, float? softcap, Tensor? sinks, "
    "Tensor? by_distance) -> Tensor"
)
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    count: Tensor,
    past_key: Tensor | None,
    past_value: Tensor | None,
    position: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    by_distance: Tensor | None,
) -> Tensor:
    """Attends to the first `position` past keys, and then to the first `count` of `key`.

    Keys are [rows, heads, tokens, width], and `query` has an axis after the heads, for those that
    share a key. With a past it is causal, and the queries start at `position`. `sinks` has a score
    for each of the query's heads, which joins its softmax and has no value. `by_distance` has a
    row for each, which is added to a score at the distance from its key to its query.
    """
    key, value = (x[:, :, : max(int(count), 0)] for x in (key, value))
    start = first = 0
    if past_key is not None and past_value is not None and position is not None:
        start = min(max(int(position), 0), past_key.shape[2])
        first = max(start - window + 1, 0) if window else 0
        key = torch.cat([past_key[:, :, first:start], key], 2)
        value = torch.cat([past_value[:, :, first:start], value], 2)
    key, value, results = key.to(query.dtype), value.to(query.dtype), []
    for queries in query.split(_EAGER_QUERIES, 3):
        end = start + queries.shape[3]
        keys, values = (x if position is None else x[:, :, : end - first] for x in (key, value))
        scores = torch.einsum("bhgqw,bhkw->bhgqk", queries, keys) * scale
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        distances = torch.arange(start, end)[:, None] - first - torch.arange(keys.shape[2])
        if by_distance is not None:
            scores = scores + by_distance[..., distances.clamp(0, by_distance.shape[-1] - 1)]
        if position is not None:
            scores.masked_fill_((distances < 0) | (distances >= (window or end)), -math.inf)
        # A query that sees no key gives all of its weight to the sink.
        sink = scores.new_tensor(torch.finfo(scores.dtype).min) if sinks is None else sinks
        sink = sink[..., None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
        results.append(torch.einsum("bhgqk,bhkw->bhgqw", weights, values))
        start = end
    return torch.cat(results, 3).contiguous()


def is_past(node: fx.Node) -> bool:
    """Whether some attention takes the node as its past keys or values."""
    return any(
        is_past(user)
        if user.target is may_round
        else user.target is cached_attention and node in user.args[4:6]
        for user in node.users
    )


@torch.library.register_fake(cached_attention)
def _output_type(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])
