"""Queries on fx graphs."""

from collections.abc import Callable, Iterable

from torch import fx


def ancestors(
    results: Iterable[fx.Node], where: Callable[[fx.Node], bool] = lambda node: True
) -> list[fx.Node]:
    """`results` and every node that they are computed from, in the graph's order.

    The search neither includes nor passes through a node for which `where` is false.
    """
    found, waiting = set(), list(results)
    while waiting:
        node = waiting.pop()
        if node not in found and where(node):
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)
