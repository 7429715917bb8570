"""One call of a model in the kernel IR. Each pass takes a program and returns one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto

import numpy as np

from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Statement
from firebrick.compile.ir.packed import PackedBuckets


class Kind(Flag):
    """A kind of target. All targets of one kind share their passes and their plan."""

    CPU = auto()
    GPU = auto()
    ANY = CPU | GPU


@dataclass(frozen=True, eq=False)
class Program:
    """`main` computes the outputs and gradients, and changes no state. `commit` then writes it.

    Both are statements until the `bind` pass, and dispatches after it.
    """

    name: str
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]  # of a training program, the loss comes first
    flags: Buffer  # one for each check that can fail at run time, such as of an index's range
    main: Sequence[Statement] | Sequence[Dispatch]
    commit: Sequence[Statement] | Sequence[Dispatch] = ()
    key: Buffer | None = None  # the random generator's, if the program draws from it
    sizes: Buffer | None = None  # the values of its free dimensions, if it has any
    # State whose old values nobody needs, even after a failed call. `main` may work in it.
    disposable: frozenset[Buffer] = frozenset()
    # For a gradient that is mostly zeros, a bool for each of its lines: whether any kernel writes
    # it but the first, which fills the gradient with zeros. See `encodings.marks_density`.
    marks: Mapping[Buffer, Buffer] = field(default_factory=dict)
    # The 16-bit type that a matmul's float32 result may take, since eager's has it.
    halves: Mapping[Buffer, np.dtype] = field(default_factory=dict)
    # A brick's programs share these, and so share the code of their equal kernels.
    structural_keys: StructuralKeys = field(default_factory=StructuralKeys)
    packed: PackedBuckets | None = None  # they share these too
    frozen: frozenset[int] = frozenset()  # the buckets whose weights it may read in a packed form
    trains: bool = False
    kind: Kind = Kind.CPU  # what the passes and the planner choose for

    def for_kind(self, kind: Kind) -> "Program":
        """A GPU's has a name of its own, since a build may report on both."""
        suffix = ".gpu" if kind is Kind.GPU and self.kind is not kind else ""
        return replace(self, name=self.name + suffix, kind=kind)

    @property
    def on_gpu(self) -> bool:
        return self.kind is Kind.GPU

    @property
    def filled(self) -> list[Buffer]:
        """The scratch buffers that the runtime fills before a call."""
        return [*filter(None, (self.key, self.sizes)), *self.inputs]

    @property
    def returned(self) -> list[Buffer]:
        """The scratch buffers that the runtime reads after a call."""
        return [*self.outputs, self.flags, *self.marks.values()]

    @property
    def live_out(self) -> list[Buffer]:
        """The scratch buffers that are read after `main`, by the runtime or by `commit`."""
        return [*self.returned, *(buffer for each in self.commit for buffer in each.reads)]


def statements_of(body: Sequence[Statement] | Sequence[Dispatch]) -> list[Statement]:
    """A program's `main` or `commit`, for a pass that comes before `bind`."""
    statements = [each for each in body if not isinstance(each, Dispatch)]
    assert len(statements) == len(body), "this pass has to come before bind"
    return statements


def dispatches_of(body: Sequence[Statement] | Sequence[Dispatch]) -> list[Dispatch]:
    """A program's `main` or `commit`, for a pass that comes after `bind`."""
    dispatches = [each for each in body if isinstance(each, Dispatch)]
    assert len(dispatches) == len(body), "this pass has to come after bind"
    return dispatches
