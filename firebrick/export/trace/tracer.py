"""Runs a function on fake tensors to get its ATen graph, with a source location on each node."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import disable_autocast_cache

from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import is_symbolic
from firebrick.export.symbolic.python_functions import taking_free_sizes
from firebrick.export.symbolic.questions import current_inquiry
from firebrick.export.torch_compat import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    aten,
    enable_python_dispatcher,
    fake_tensor_log,
    lazy_graph_module,
    no_dispatch,
    schema_of,
)
from firebrick.export.trace.recorder import Recorder
from firebrick.export.trace.strided_views import StridedViews


def trace(
    function: Callable[..., Sequence[Any]],
    examples: Sequence[Tensor],
    find_location: Callable[[], SourceLocation] = SourceLocation,
) -> fx.GraphModule:
    """Only the examples' shapes and dtypes count; the function gets contiguous tensors."""
    inquiry = current_inquiry()
    if inquiry and not inquiry.check:
        inquiry.locate = find_location
    recorder, mode = Recorder(find_location), FakeTensorMode(allow_non_fake_inputs=True)
    with no_dispatch():
        metas = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in examples]
    is_free = bool(inquiry and inquiry.dims) or is_symbolic(metas)
    if is_free:  # even a view of fixed shape can have a free storage, which the cache cannot key
        mode.cache_enabled = False
    fakes = [FakeTensor(mode, meta, torch.device("cpu")) for meta in metas]
    with (
        _no_logged_errors(),
        mode,
        enable_python_dispatcher(),
        recorder,
        disable_autocast_cache(),  # it would reuse casts from outside the graph
        torch.compiler.set_stance("force_eager"),
        taking_free_sizes() if is_free else nullcontext(),
    ):
        for fake in fakes:
            recorder.add_input(fake)
        recorder.add_output(list(function(*fakes)))
    return lazy_graph_module(recorder.root, recorder.graph)


@contextmanager
def _no_logged_errors() -> Iterator[None]:
    """torch logs a traceback for an error that it then raises, and that a build reports itself."""
    quiet = lambda record: not record.exc_info  # noqa: E731
    fake_tensor_log.addFilter(quiet)
    try:
        yield
    finally:
        fake_tensor_log.removeFilter(quiet)


def functional(module: fx.GraphModule) -> fx.GraphModule:
    """The same results with no op that writes to a tensor. Writes to inputs are dropped."""
    if not any(map(_mutates, module.graph.nodes)):
        return module
    runner = StridedViews(module, {node: written_arguments(node) for node in module.graph.nodes})
    examples = [node.meta["val"] for node in placeholders(module.graph)]
    written = [n.meta["val"] for node in module.graph.nodes for n in written_arguments(node)]
    is_lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in written)

    def rewritten(*tensors: Tensor) -> Any:
        with _EagerConjugation() if is_lazy else nullcontext():
            run = torch.func.functionalize(runner.run)
            return run(*tensors, enable_io_processing=False)

    result = trace(rewritten, examples, lambda: runner.location)
    for node in reversed(result.graph.nodes):
        if node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder":
            node.replace_all_uses_with(node.args[1])
            result.graph.erase_node(node)
    return result


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: fx.Graph) -> list[Any]:
    results: Any = graph.output_node().args[0]
    return list(results)


def takes_only_shape(op: Any) -> bool:
    """As `zeros_like` and `new_ones` do, which read no value of their tensor."""
    name = getattr(op, "__name__", "").partition(".")[0]
    return name.startswith("new_") or name.endswith("_like")


def written_arguments(node: fx.Node) -> list[fx.Node]:
    if not _mutates(node):
        return []
    written: list[fx.Node] = []
    for position, argument in enumerate(schema_of(node.target).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = (
                node.args[position] if position < len(node.args) else node.kwargs.get(argument.name)
            )
            fx.map_arg(value, written.append)
    return written


def view_base(node: fx.Node) -> fx.Node:
    """The node that made the memory which this one views."""
    while True:
        op = node.args[0].target if node.target is operator.getitem else node.target  # type: ignore[union-attr]
        if not getattr(op, "is_view", False):
            return node
        node = node.args[0]  # type: ignore[assignment]


def whole_storage(node: fx.Node) -> fx.Node | None:
    """A node that holds all of this one's memory, and reads that memory as the same values."""
    base, own = view_base(node), node.meta["val"]
    while node is not base:
        source = node.all_input_nodes[0]
        source = source.all_input_nodes[0] if node.target is operator.getitem else source
        seen = source.meta["val"]
        if (seen.dtype, seen.is_conj(), seen.is_neg()) != (own.dtype, own.is_conj(), own.is_neg()):
            return node if view_base(source) is source else None
        node = source
    return node


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


class _EagerConjugation(TorchDispatchMode):
    """Undoing a write through a conjugated view would leave its base marked as conjugated."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        eager = {aten._conj.default: aten.conj_physical, aten._neg_view.default: aten.neg}
        return eager.get(op, op)(*args, **(kwargs or {}))


class LocationKeeper(fx.Interpreter):
    location = SourceLocation()

    def run_node(self, node: fx.Node) -> Any:
        self.location = node.meta.get("location", self.location)
        return super().run_node(node)
