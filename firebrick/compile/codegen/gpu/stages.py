"""Runs a row's stages in one team, with what it can in registers and as few barriers as it can.

A short stage is written out, so that each of a thread's steps has registers of its own. A buffer
stays in those if every stage gives each of its elements to the same step of the same thread.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

from firebrick.compile.codegen.cpu.elementwise import in_memory_order
from firebrick.compile.codegen.cpu.reduction import Merged
from firebrick.compile.codegen.evaluation import MemRefs, cost
from firebrick.compile.codegen.gpu.elementwise import elementwise_in
from firebrick.compile.codegen.gpu.hardware import WARP
from firebrick.compile.codegen.gpu.reduction import one_total, reduction_in, with_term
from firebrick.compile.codegen.gpu.scatter import scatter_in
from firebrick.compile.codegen.gpu.teams import (
    UNROLLED_COST,
    Team,
    all_of,
    is_below,
    lanes_of,
    split,
    tree,
)
from firebrick.compile.codegen.gpu.vectors import VectorPoint, lanes_along, power_up_to
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.scalars import FUNCTIONS, identity
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import (
    INT64,
    Apply,
    Buffer,
    Constant,
    Expression,
    Load,
    Position,
    apply,
    loads,
    reindex,
    rewrite,
)
from firebrick.compile.ir.kernel import Kernel, Reduction, Scatter, Store, store_expressions
from firebrick.runtime.sizes import bound

UNROLLED_ELEMENTS = 16  # of a row, for one thread
HELD_BYTES = 128 << 10  # of a workgroup's registers, which is half of a multiprocessor's
MOST_HELD_BYTES = 448  # of one thread's


@dataclass(frozen=True, kw_only=True)
class Known(MemRef):
    """Stands for an integer that the kernel has at hand, such as the number of its row."""

    value: Index

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        return self.kernel.unify(self.value)[0]


@dataclass(frozen=True)
class _Registers(MemRef):
    """One step's part of a thread's array, whatever address the stage has for it."""

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        return super().load(0, lanes)

    def store(self, at: Index, value: Value, stride: int = 1, lanes: int | None = None) -> None:
        super().store(0, value)


def known(team: Team, values: Mapping[Buffer, Index]) -> dict[Buffer, MemRef]:
    return {cell: Known(team.kernel, "", INT64, 1, value=x) for cell, x in values.items()}


def at_row(stage: Kernel, cells: Sequence[Buffer], local: Collection[Buffer]) -> Kernel:
    """The stage without its first axes, whose index it reads from `cells`.

    A `local` buffer has room for only the one row.
    """

    def within(node: Expression) -> Expression:
        if not isinstance(node, Load | Position):
            return node
        strides, moved = node.address.strides, node.address.strides[len(cells) :]
        here = Affine(0, (0,) * len(moved))
        pairs = zip(cells, strides, stage.shape, strict=False)
        terms = [apply("mul", Load(x, here), step) for x, step, n in pairs if step and n != 1]
        node = replace(node, address=Affine(node.address.offset, moved))
        if isinstance(node, Position):
            return reduce(partial(apply, "add"), [node, *terms])
        if node.buffer in local or not terms:
            return node
        terms += [node.indirect] if node.indirect else []
        return replace(node, indirect=reduce(partial(apply, "add"), terms))

    return replace(stage.rewritten(within), shape=stage.shape[len(cells) :])


@dataclass(frozen=True)
class Walk:
    """Which thread takes which index. `size` threads divide the `inner` axes of each `outer` index.

    With no inner axes, they all take that index.
    """

    outer: Shape
    inner: Shape
    size: int
    lanes: int = 1

    @property
    def steps(self) -> int:
        return math.ceil(bound(math.prod(self.inner)) / self.lanes / self.size)

    @property
    def is_repeated(self) -> bool:
        return not self.inner and self.size > 1

    def rounds(self, team: Team) -> int:
        return math.ceil(bound(math.prod(self.outer)) / (team.size // self.size))

    def visits(self, team: Team, rounds: Sequence[int] = ()) -> Iterator[tuple[int, list[Index]]]:
        """The number and the index of each step, in a branch that only a thread with one takes."""
        kernel, count, size = team.kernel, team.size // self.size, self.size
        results, vectors = math.prod(self.outer), math.prod(self.inner) // self.lanes
        for turn in rounds or range(self.rounds(team)):
            result = (team.member // size if count > 1 else 0) + turn * count
            has_result = is_below(kernel, result, (turn + 1) * count, results)
            for step in range(self.steps):
                number = replace(team, size=size).member + step * size
                has_term = not self.inner or is_below(kernel, number, (step + 1) * size, vectors)
                for _ in kernel.when(all_of(team.is_busy, has_result, has_term)):
                    index = split(result, self.outer) + split(number * self.lanes, self.inner)
                    yield turn * self.steps + step, index


@dataclass
class _Stage:
    """`terms` and `results` are the walks of the parts that are written out."""

    spec: Kernel
    merged: Merged | None = None
    terms: Walk | None = None
    results: Walk | None = None
    reads: set[Hashable] = field(default_factory=set)  # the places that go through memory
    writes: set[Hashable] = field(default_factory=set)

    def accesses(self) -> Iterator[tuple[Load, Walk | None, bool]]:
        """Each load and then each target, with its walk and whether it is written."""
        spec = self.spec
        if isinstance(spec.main_op, Reduction):
            yield from ((load, self.terms, False) for load in loads(spec.main_op.operand))
        roots = [x for each in spec.epilogue for x in (each.value, each.target.indirect) if x]
        yield from ((load, self.results, False) for load in loads(*roots))
        for store in spec.epilogue:
            if isinstance(spec.main_op, Scatter):
                yield store.target, None, False
            yield store.target, self.results, True


@dataclass
class Held:
    """A load whose values are in registers."""

    load: Load
    walk: Walk
    buffer: Buffer  # which stands for it in the stages
    is_given: bool  # whether it has to be loaded before they run

    @property
    def width(self) -> int:
        return self.walk.lanes if any(self.load.address.strides[-1:]) else 1


class Stages:
    """`place_of` is equal for buffers that lie in one place, and None for a `Known`.

    Nothing else reads a `local` buffer. If it `repeats`, one `run` follows another on the same row.
    """

    def __init__(
        self,
        team: Team,
        specs: Sequence[Kernel],
        place_of: Callable[[Buffer], Hashable],
        local: Collection[Buffer] = (),
        repeats: bool = False,
    ) -> None:
        self._team, self._place_of, self._local = team, place_of, local
        lanes = self._lanes(specs)
        self._stages = [self._planned(spec, lanes, repeats) for spec in specs]
        self._held = self._choose_held()
        for stage in self._stages:
            for load, walk, is_written in stage.accesses():
                if (place := place_of(load.buffer)) and self._key(load, walk) not in self._held:
                    (stage.writes if is_written else stage.reads).add(place)
            if stage.merged and stage.results and stage.results.size * team.gap > WARP:
                stage.writes.add(id(stage))  # the warps' totals
        self._waits = self._barriers(repeats)

    @property
    def held(self) -> list[Held]:
        return list(self._held.values())

    def in_memory(self, buffer: Buffer) -> bool:
        place = self._place_of(buffer)
        return any(place in stage.reads | stage.writes for stage in self._stages)

    @property
    def waits(self) -> bool:
        """Whether the threads of a team ever have to wait for each other's results."""
        written = {place for stage in self._stages for place in stage.writes}
        return self._team.size > 1 and any(stage.reads & written for stage in self._stages)

    def registers(self, wanted: Sequence[Held] | None = None) -> dict[Buffer, MemRef]:
        """A new set, for these or for all that is held."""
        buffers = (each.buffer for each in wanted or self.held)
        return {buffer: self._team.kernel.stack(buffer.dtype, buffer.size) for buffer in buffers}

    def fetch(self, team: Team, memories: MemRefs, wanted: Sequence[Held]) -> None:
        """Loads them. No value is used here, so all are in flight at once."""
        by_walk = defaultdict(list)
        for each in wanted:
            by_walk[each.walk].append(each)
        for walk, group in by_walk.items():
            for step, index in walk.visits(team):
                point = self._point(memories, walk, step, index)
                for each in group:
                    own = memories[each.buffer]
                    own.store(step * each.width, point.value(each.load))

    def run(self, team: Team, memories: MemRefs) -> None:
        for stage, waits in zip(self._stages, self._waits, strict=True):
            if waits:
                team.sync()
            self._run(team, memories, stage)

    def _lanes(self, specs: Sequence[Kernel]) -> int:
        """One length of vector for all the stages, so that they can share registers."""
        found = []
        for spec in specs:
            most = bound(spec.elements) / self._team.size
            if spec.main_op is None and most > 1:
                shape, stores = in_memory_order(spec)
                found.append(lanes_along(store_expressions(stores), shape, -1, most))
            elif isinstance(spec.main_op, Reduction) and spec.size == 1 and most > 1:
                merged = Merged.of(spec, spec.main_op)
                found.append(lanes_along([merged.operand], merged.kept + merged.reduced, -1, most))
        return min(found, default=1)

    def _planned(self, spec: Kernel, lanes: int, repeats: bool) -> _Stage:
        team, main_op = self._team, spec.main_op

        def along(outer: Shape, inner: Shape, roots: Sequence[Expression]) -> Walk | None:
            fits = bound(math.prod(inner)) > team.size
            walk = Walk(outer, inner, team.size, lanes if fits else 1)
            elements = walk.steps * walk.lanes
            is_short = (
                elements <= UNROLLED_ELEMENTS and elements * cost(*roots) <= 4 * UNROLLED_COST
            )
            return walk if is_short or elements == 1 else None

        if main_op is None:
            shape, stores = in_memory_order(spec)
            walk = Walk((1,), (), team.size) if spec.size == 1 else None
            walk = walk or along((), shape, store_expressions(stores))
            return _Stage(replace(spec, shape=shape, epilogue=stores), results=walk)
        if not isinstance(main_op, Reduction):
            return _Stage(spec)
        merged = Merged.of(spec, main_op)
        main_op = Reduction(merged.function, merged.reduced, merged.operand)
        spec = replace(spec, shape=merged.kept, epilogue=merged.epilogue, main_op=main_op)
        if spec.size == 1:
            terms = along((1,), merged.reduced, [merged.operand])
            return _Stage(spec, merged, terms, Walk((1,), (), team.size))
        if repeats and (terms := held_product(team, spec, merged)):
            return _Stage(spec, merged, terms, Walk(merged.kept, (), terms.size))
        return _Stage(spec)

    def _key(self, load: Load, walk: Walk | None) -> Hashable:
        """Equal for loads that give each step of each thread the same element. None if unsure."""
        place, start = self._place_of(load.buffer), self._structure(load.indirect)
        if place is None or start is None:
            return None
        address, common = load.address, (place, load.buffer.dtype, start)
        if not any(address.strides):
            return *common, address.offset
        if walk is None:
            return None
        shape, flat = walk.outer + walk.inner, (math.prod(walk.outer), math.prod(walk.inner))
        if not walk.inner and walk.size == 1:  # a thread for each index, as in an elementwise stage
            flat, walk = (1, flat[0]), replace(walk, size=self._team.size)
        layout = address.reshaped(shape, flat) or (shape, address)
        return *common, flat, walk.size, walk.lanes, layout

    def _structure(self, node: Expression | None) -> Hashable:
        """Equal for equal offsets. None for one that comes from data, or moves within the row."""
        match node:
            case None:
                return ()
            case Constant(value=value):
                return (value,)
            case Load(buffer=cell) if self._place_of(cell) is None:
                return cell
            case Apply("add" | "mul" as function, (first, second)):
                parts = self._structure(first), self._structure(second)
                return None if None in parts else (function, *parts)
        return None

    def _choose_held(self) -> dict[Hashable, Held]:
        """What the stages pass to each other comes first, and then what they are given."""
        uses: dict[Hashable, list[Any]] = defaultdict(list)
        for stage in self._stages:
            accesses = list(stage.accesses())
            read = {self._place_of(x.buffer) for x, _, is_written in accesses if not is_written}
            is_in_place = any(self._place_of(each) in read for each in stage.spec.writes)
            for load, walk, is_written in accesses:
                key = self._key(load, walk)
                # All of a team would read what its leader overwrites.
                if is_written and (not walk or (walk.is_repeated and is_in_place)):
                    key = None
                uses[self._place_of(load.buffer)].append((key, load, walk, is_written))
        passed: list[Any] = []
        given: list[Any] = []
        for found in uses.values():
            keys, writers = {each[0] for each in found}, [x[2] for x in found if x[3]]
            is_given = not found[0][3]
            if not writers:
                given += [(key, load, walk, True) for key, load, walk, _ in found]
            elif len(keys) == 1 and None not in keys:
                is_read = len(writers) < len(found) or found[0][1].buffer in self._local
                if is_read and not (is_given and writers[0].is_repeated):
                    passed.append((*keys, found[0][1], found[0][2], is_given))
        held: dict[Hashable, Held] = {}
        room = min(HELD_BYTES // self._team.kernel.threads, MOST_HELD_BYTES)
        for key, load, walk, is_given in passed + given:
            if key is None or key in held:
                continue
            if not walk or not any(load.address.strides):
                walk = Walk((1,), (), self._team.size)
                load = _uniform(load)
            each = Held(load, walk, Buffer(load.dtype, 0), is_given)
            each.buffer.size = walk.rounds(self._team) * walk.steps * each.width
            if (size := each.buffer.size * max(load.dtype.itemsize, 4)) <= room:
                held[key], room = each, room - size
        return held

    def _barriers(self, repeats: bool) -> list[bool]:
        """Whether each stage has to wait for the others' accesses to memory."""
        waits = [False] * len(self._stages)
        read: set[Hashable] = set()
        written: set[Hashable] = set()
        for number, stage in [*enumerate(self._stages)] * (1 + repeats):
            waits[number] |= bool(stage.reads & written or stage.writes & (read | written))
            if waits[number]:
                read, written = set(), set()
            read, written = read | stage.reads, written | stage.writes
        return waits

    def _from_registers(self, roots: Sequence[Expression], walk: Walk | None) -> list[Expression]:
        return rewrite(roots, partial(self._in_registers, walk))

    def _in_registers(self, walk: Walk | None, node: Expression) -> Expression:
        if not isinstance(node, Load):
            return node
        # Its offset has been rewritten already, and one that is held came from data.
        offsets = {each.buffer for each in loads(node.indirect)} if node.indirect else set()
        is_gather = any(each.buffer in offsets for each in self._held.values())
        held = None if is_gather else self._held.get(self._key(node, walk))
        return Load(held.buffer, node.address) if held else node

    def _at_step(self, memories: MemRefs, step: int) -> MemRefs:
        views: dict[Buffer, MemRef] = {}
        for each in self.held:
            at = step * each.width if any(each.load.address.strides) else 0
            views[each.buffer] = _Registers(**vars(replace(memories[each.buffer], start=at)))
        return ChainMap(views, memories)  # type: ignore[arg-type]

    def _point(
        self,
        memories: MemRefs,
        walk: Walk,
        step: int,
        index: list[Index],
        result: Value | None = None,
    ) -> VectorPoint:
        own = self._at_step(memories, step)
        return VectorPoint(self._team.kernel, own, index, -1, walk.lanes, result)

    def _run(self, team: Team, memories: MemRefs, stage: _Stage) -> None:
        spec, kernel = stage.spec, team.kernel
        if not (walk := stage.results):
            spec = spec.rewritten(partial(self._in_registers, None))
            memories = self._at_step(memories, 0)
            match spec.main_op:
                case Reduction() as main_op:
                    return reduction_in(team, memories, spec, main_op)
                case Scatter() as main_op:
                    return scatter_in(team, memories, spec, main_op)
            return elementwise_in(team, memories, spec)
        parts = self._from_registers([store.value for store in spec.epilogue], walk)
        kept, stored = [], []
        for store, value in zip(spec.epilogue, parts, strict=True):
            target, held = store.target, self._held.get(self._key(store.target, walk))
            if held:
                kept.append((Load(held.buffer, target.address), value, target.buffer.dtype))
            if not (held and target.buffer in self._local):
                indirect = target.indirect and self._from_registers([target.indirect], walk)[0]
                stored.append(Store(replace(target, indirect=indirect), value))
        for turn in range(walk.rounds(team)):
            total = self._total(team, memories, stage, turn) if stage.merged else None
            for step, index in walk.visits(team, [turn]):
                point = self._point(memories, walk, step, index, total)
                values = [point.value(value) for _, value, _ in kept]
                for _ in Team(kernel, walk.size if walk.is_repeated else 1, team.gap).leader():
                    point.run(stored)
                for (target, _, dtype), new in zip(kept, values, strict=True):
                    point.store(target, new if dtype == target.dtype else new.rounded(dtype))

    def _total(self, team: Team, memories: MemRefs, stage: _Stage, turn: int) -> Value:
        assert stage.merged
        kernel, walk = team.kernel, stage.terms
        (operand,) = self._from_registers([stage.merged.operand], walk)
        merged, dtype = stage.merged._replace(operand=operand), operand.dtype
        if not walk:
            return one_total(team, self._at_step(memories, 0), merged)
        lanes, total = walk.lanes if walk.lanes > 1 else None, kernel.stack(dtype, walk.lanes)
        total.store(0, kernel.constant(identity(merged.function, dtype), dtype, lanes))
        for step, index in walk.visits(team, [turn]):
            point = self._point(memories, walk, step, index)
            total.store(0, with_term(total.load(0, lanes), point, merged))
        own = tree(FUNCTIONS[merged.function], lanes_of(total.load(0, lanes)))
        return replace(team, size=walk.size).combine(merged.function, own)


def held_product(team: Team, spec: Kernel, merged: Merged) -> Walk | None:
    """The walk of a reduction with several results, if its terms are few enough to be held."""
    size = min(power_up_to(team.size / bound(spec.size)), WARP)
    size = min(size, power_up_to(bound(math.prod(merged.reduced))))
    lanes = math.gcd(4, merged.reduced[-1]) if isinstance(merged.reduced[-1], int) else 1
    walk = Walk(merged.kept, merged.reduced, size, lanes)
    elements = walk.rounds(team) * walk.steps * lanes
    room = min(HELD_BYTES // team.kernel.threads, MOST_HELD_BYTES) * 3 // 4
    fits = elements * merged.operand.dtype.itemsize <= room
    return walk if fits and elements * cost(merged.operand) <= 2 * UNROLLED_COST else None


def _uniform(load: Load) -> Load:
    """The same load, for an index of one axis."""
    (moved,) = reindex([load], lambda address: Affine(address.offset, (0,)))
    assert isinstance(moved, Load)
    return moved
