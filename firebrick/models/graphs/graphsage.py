"""GraphSAGE: each node joins its own features with a summary of sampled neighbours."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.layers import linear, relu_layers
from firebrick.models.options import Options, require
from firebrick.models.sizes import Axes, free
from firebrick.models.vision.classifier import stripes


@dataclass(frozen=True, kw_only=True)
class GraphSAGEOptions(Options):
    """`batch_size` is how many nodes, graphs or pairs a call scores."""

    nodes: int
    edges: int
    features: int
    classes: int
    width: int
    samples: tuple[int, ...]  # how many neighbours each layer draws
    task: Literal["node", "graph", "link"] = "node"
    aggregator: Literal["mean", "pool"] = "mean"
    lr: float = 0.01
    weight_decay: float = 0.0


class Edges(NamedTuple):
    """Padding is not `real`, and joins node 0 to itself."""

    sources: Tensor
    targets: Tensor
    real: Tensor

    @classmethod
    def of(cls, sources: Tensor, targets: Tensor) -> "Edges":
        real = (sources >= 0) & (targets >= 0)
        return cls(sources * real, targets * real, real)

    def degrees(self, count: int) -> Tensor:
        return self.targets.new_zeros(count).index_add(0, self.targets, self.real.long())

    def sampled(self, count: int, samples: int) -> "Edges":
        """For each of `count` targets, `samples` of its edges, drawn with replacement."""
        degrees = self.degrees(count).unsqueeze(1)
        order = torch.where(self.real, self.targets, count).argsort(stable=True)
        draws = torch.randint(2**24, (count, samples), device=order.device) % degrees.clamp(min=1)
        places = (degrees.cumsum(0) - degrees + draws).clamp(max=len(order) - 1)
        sources = torch.where(degrees > 0, self.sources[order[places]], -1)
        targets = torch.arange(count * samples, device=order.device) // samples
        return Edges.of(sources.flatten(), targets)

    def messages(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources) * self.real.unsqueeze(1)

    def mean(self, x: Tensor, count: int) -> Tensor:
        totals = x.new_zeros(count, x.shape[1]).index_add(0, self.targets, self.messages(x))
        return totals / self.degrees(count).clamp(min=1).unsqueeze(1)

    def maximum(self, x: Tensor) -> Tensor:
        """Of features that are not negative."""
        targets = self.targets.unsqueeze(1).expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(0, targets, self.messages(x), "amax")


class Layer(nn.Module):
    def __init__(self, inputs: int, width: int, pools: bool) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, width)
        self.pool = relu_layers(inputs, 2 * width) if pools else None
        self.neighbours = linear(2 * width if pools else inputs, width)

    def forward(self, x: Tensor, edges: Edges) -> Tensor:
        if self.pool:
            return self.own(x) + self.neighbours(edges.maximum(self.pool(x)))
        return self.own(x) + edges.mean(self.neighbours(x), len(x))


class GraphSAGE(ZooModel[GraphSAGEOptions]):
    """Hamilton et al., 2017, "Inductive Representation Learning on Large Graphs", arXiv:1706.02216.

    Training draws neighbours afresh in each step, and prediction takes them all.
    """

    presets = {
        "paper": GraphSAGEOptions(
            nodes=4096,
            edges=65_536,
            features=602,
            classes=41,
            width=256,
            samples=(25, 10),
            batch_size=512,
        ),
        "tiny": GraphSAGEOptions(
            nodes=32, edges=96, features=6, classes=3, width=16, samples=(3, 2), batch_size=8
        ),
    }

    def __init__(self, options: GraphSAGEOptions) -> None:
        super().__init__(options)
        require(bool(options.samples), "samples is empty; it needs a number for each layer.")
        width, pools = options.width, options.aggregator == "pool"
        self.layers = nn.ModuleList(
            Layer(width if n else options.features, width, pools)
            for n in range(len(options.samples))
        )
        self.head = nn.Identity() if options.task == "link" else nn.Linear(width, options.classes)

    def embed(self, features: Tensor, edges: Tensor) -> Tensor:
        """A unit vector for each node. The last layer has no ReLU, so that they can be opposed."""
        torch.ops.aten._assert_async.msg(
            (edges < len(features)).all(), "edges names a node that features has no row for"
        )
        x, every = features, Edges.of(*edges.unbind(1))
        for number, (layer, samples) in enumerate(
            zip(self.layers, self.options.samples, strict=True), 1
        ):
            x = layer(x, every.sampled(len(x), samples) if self.training else every)
            x = F.normalize(F.relu(x) if number < len(self.layers) else x)
        return x

    def forward(self, features: Tensor, edges: Tensor, queries: Tensor) -> Tensor:
        """Logits. `edges` is [edges, 2], from source to target, and a negative end is padding.

        By task, `queries` holds the nodes to classify, each node's graph, or pairs of nodes.
        """
        x = self.embed(features, edges)
        if self.options.task == "graph":
            members = Edges.of(torch.arange(len(x), device=x.device), queries)
            return self.head(members.mean(x, self.options.batch_size))
        chosen = F.embedding(queries, x)
        if self.options.task == "link":
            return (chosen[:, 0] * chosen[:, 1]).sum(-1)
        return self.head(chosen)

    def loss(self, features: Tensor, edges: Tensor, queries: Tensor, labels: Tensor) -> Tensor:
        logits = self(features, edges, queries)
        if self.options.task == "link":
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        return F.cross_entropy(logits, labels)

    def free_axes(self) -> dict[str, Axes]:
        """The number of graphs is fixed, since no input of predict has it as a size."""
        nodes, edges = {0: free("nodes", self.options.nodes)}, free("edges", self.options.edges)
        by_graph = {"queries": nodes, "labels": {0: None}} if self.options.task == "graph" else {}
        return {"features": nodes, "edges": {0: edges}} | by_graph

    def example_batch(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Edges stay within groups, whose class shows faintly in each node's features."""
        options, nodes, rows = self.options, self.options.nodes, self.options.batch_size
        count = rows if options.task == "graph" else options.classes
        groups, labels = torch.arange(nodes) % count, torch.randperm(count) % options.classes
        features = stripes(labels[groups], options.classes, options.features)

        def pairs(size: int, apart: Tensor | int) -> Tensor:
            first, other = torch.randint(nodes, (2, size))
            return torch.stack(
                [first, (other - other % count + (first + apart) % count) % nodes], 1
            )

        edges = pairs(options.edges, 0).masked_fill(torch.rand(options.edges, 1) < 0.1, -1)
        if options.task == "graph":
            return features, edges, groups, labels
        if options.task == "link":
            linked = torch.randint(2, (rows,))
            return features, edges, pairs(rows, 1 - linked), linked
        chosen = torch.randint(nodes, (rows,))
        return features, edges, chosen, labels[groups[chosen]]

    def recipe(self) -> Recipe:
        return Recipe(self, self.example_batch()[:3], self.objective(GraphSAGE.loss))
