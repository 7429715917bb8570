"""The memory ladder: how much each set of rungs needs, worked out before anything runs."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from humanfriendly import format_size

from firebrick.runtime.errors import InputError, MemoryLimitError
from firebrick.runtime.execution.layout import total
from firebrick.runtime.execution.pieces import splits_of
from firebrick.runtime.execution.prefetch import WindowPlan
from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.format.brick import TOTAL, Brick, module_name, moment_size, possible_moments
from firebrick.runtime.format.encodings import BF16, ENCODINGS, EXACT, INT8, usable
from firebrick.runtime.manifest import (
    BLOCK_ELEMENTS,
    Program,
    Schedule,
    Split,
    aligned,
    byte_size,
    element_type,
    entries,
    packed_buckets,
    weight_program,
)
from firebrick.runtime.memory.arena import Demand, Demands
from firebrick.runtime.optimizers import (
    AVERAGE,
    rules_of,
    tensor_update_bytes,
    updates_of,
    variants_in_use,
)
from firebrick.runtime.state.growing import growing_bucket, grown_size
from firebrick.runtime.state.packed import working_bytes
from firebrick.runtime.state.state import Key

RECOMPUTE, MICRO_BATCH, PAGE = "recompute", "micro-batch", "page"
LOSSY = {BF16: "bf16-moments", INT8: "int8-moments"}
RUNGS = (RECOMPUTE, MICRO_BATCH, *LOSSY.values(), PAGE)
"""Cheapest first."""

ONE_PASS, TWO_PASS = "one-pass", "two-pass"
# A paged update takes this many elements at a time, so that they stay in cache.
STAGED_ELEMENTS = 4 * BLOCK_ELEMENTS
MAX_UPDATE_THREADS = 4
# Measured costs: of an instance of a module, for each byte of its code, and of one bound call.
INSTANCE_BYTES, CALL_BYTES = 4, 12 << 10
# This much of those counts as Python's own memory, so that a small model has a small plan.
UNPLANNED_CODE = 4 << 20

# What a training call does with its gradients. ADD is ACCUMULATE after the first batch: its
# gradients need memory beside the totals, so that a failure leaves those as they were.
STEP, GRADIENTS, ACCUMULATE, ADD = KINDS = ("step", "gradients", "accumulate", "add")


class CallMode(NamedTuple):
    """A way to call a model. For training, `kind` says what becomes of the gradients."""

    entry: str
    kind: str = ""

    @property
    def objective(self) -> str:
        return self.entry.removeprefix("objective ")


class Rungs(NamedTuple):
    """A set of rungs. The fields are in order of cost, so tuples sort with the fastest first."""

    paged: bool = False
    lossiness: int = 0  # the index of the moments' encoding in ENCODINGS
    level: int = 0  # 0 for whole batches, and then ever smaller micro-batches
    recompute: bool = False
    unpacked: bool = True  # it reads the weights as they are stored; see `runtime.state.packed`

    @property
    def encoding(self) -> str:
        return ENCODINGS[self.lossiness]

    @property
    def names(self) -> list[str]:
        is_on = self.recompute, self.level, *(self.encoding == each for each in LOSSY), self.paged
        return list(itertools.compress(RUNGS, is_on))

    def schedule(self, program: Program) -> Schedule:
        if not self.unpacked and "packed" in program:
            return program["packed"]["schedule"]
        return (self.recompute and program["recompute"]) or program["schedule"]

    def reads(self, program: Program) -> list[int]:
        return (program if self.unpacked else program.get("packed", program))["reads"]

    def split(self, program: Program) -> Split | None:
        """The split into micro-batches that these rungs take, or the finest that there is."""
        return splits_of(program)[: self.level][-1] if self.level and program["splits"] else None

    def parts(self, program: Program) -> list[Program]:
        """The programs that run for `program`: itself or its split, and its batch weight's."""
        weighing = [weight] if (weight := weight_program(program)) else []
        split = self.split(program)
        return weighing + ([split["weight"], split["gradient"]] if split else [program])


class Room(NamedTuple):
    """The working memory of one call, in bytes."""

    scratch: int = 0
    window: int = 0
    outputs: int = 0


@dataclass(frozen=True)
class Plan:
    """The memory that some call modes need on a set of rungs."""

    rungs: Rungs
    room: Room
    staging: int  # the bytes of one operand in the staging area of a paged update
    windows_gradients: bool  # gradients pass through the window, a few at a time
    reads: frozenset[int]  # buckets that are kept in memory
    reserved: Mapping[Key, int]  # the bytes that it writes in memory, which clones cannot share
    parts: Mapping[str, int]  # the bytes that it needs, by what they are for
    # With these it counts one call's demand. Without, it covers every call up to the bound.
    sizes: CallSizes | None = None
    demand: Demand | None = None
    tokens: int = 0  # of a decoder's cache, that it has room for

    @cached_property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def peak_at_bound(self) -> int:
        most = self.room.scratch + max(0, self.room.outputs - self.room.window)
        return self.peak - self.parts["scratch"] - self.parts["outputs"] + most

    @property
    def workspace_size(self) -> int:
        """The part of the peak that is the workspace, which clones can share."""
        parts = "gradients", "scratch", "optimizer", "window", "outputs", "workspace"
        return sum(self.parts[part] for part in parts)

    def beside(self, **parts: int) -> "Plan":
        """This plan with more parts, for other things that are in memory."""
        return replace(self, parts={**self.parts, **parts})


Plans = Callable[[frozenset[CallMode]], Iterable[Plan]]


@dataclass(frozen=True)
class Choices:
    """The options of `load` that limit which rungs may be taken."""

    lossy: bool | None = None  # None keeps the moments in the encoding that they have
    pinned: Collection[str] | None = None
    in_backward: str | None = None
    packs: bool = True


class Ladder:
    """Makes the plans for one brick, and chooses among them."""

    def __init__(
        self,
        brick: Brick,
        choices: Choices,
        threads: int,
        *,
        grows: bool,
        workspace_bytes: int = 0,
        code_bytes: int | None = None,
    ) -> None:
        """The last two are the device's; see `CpuDevice`."""
        self._workspace_bytes, self._code_bytes = workspace_bytes, code_bytes
        self.manifest = manifest = brick.manifest
        self.packed = packed_buckets(manifest)
        # Plans count this bucket by its tokens, which `with_cache` gives them.
        self.growing = growing_bucket(manifest) if grows else None
        self._cache_sizes: dict[int, int] = {}
        self._packing_bytes = {n: working_bytes(n, each) for n, each in self.packed.items()}
        self.choices, self._entries = choices, entries(manifest)
        self.update_threads = min(threads, MAX_UPDATE_THREADS)
        modules = (brick.attachments[module_name(each["target"])] for each in manifest["modules"])
        self._module_size = max((module.size for module in modules), default=0)
        programs = [each for entry in self._entries.values() for each in entry["programs"]]
        # Commits write these in place, so they are never paged.
        self.written = {bucket for program in programs for bucket in program["writes"]}
        self.trained = {bucket for program in programs for bucket in program["gradients"]}
        self._pageable = set(range(len(manifest["spans"]))) - self.written
        self._moments = possible_moments(manifest)
        rules = [rule for each in manifest["objectives"].values() for rule in rules_of(each)]
        # A paged kernel reads the gradient, the weight and the moments, or else a sum of squares.
        self.staged_operands = 2 + max(
            (len(x["moments"]) for x in rules if x["elementwise"]), default=0
        )
        self._levels = max(len(splits_of(program)) for program in programs)
        self.has_free_sizes = any(program.get("dims") for program in programs)
        self._demands, self._recent_demands = Demands(), Recent()
        self._smallest: dict[str, list[CallSizes]] = {}
        self._windows: dict[tuple[int, bool], WindowPlan] = {}
        self._plans: dict[Any, Plan] = {}
        self._rooms: dict[Any, Room] = {}
        self._check_choices()

    def usual_modes(self) -> list[CallMode]:
        """One mode for each entry point, with a whole training step for an objective."""
        return [CallMode(name, STEP * name.startswith("objective ")) for name in self._entries]

    def choose(self, modes: frozenset[CallMode], plans: Plans, limit: int) -> Plan:
        """The fastest plan that fits the limit. Raises MemoryLimitError if none does."""
        if plan := next((plan for plan in plans(modes) if plan.peak <= limit), None):
            return plan
        raise self.limit_error(modes, min(plans(modes), key=lambda plan: plan.peak), limit)

    def hardest(self, plans: Plans, limit: int) -> frozenset[CallMode]:
        """The modes to report a plan for before any call has been made.

        Those are all the usual ones if they fit together, or else the largest that fits alone, or
        else the smallest.
        """
        every = frozenset(self.usual_modes())
        if any(plan.peak <= limit for plan in plans(every)):
            return every
        needs = {
            mode: min(plan.peak for plan in plans(frozenset([mode]))) for mode in sorted(every)
        }
        easiest, *others = sorted(needs, key=needs.__getitem__)
        return frozenset([easiest, *(mode for mode in others if needs[mode] <= limit)][-1:])

    def limit_error(
        self, modes: Iterable[CallMode], least: Plan, limit: int, *, is_found: bool = False
    ) -> MemoryLimitError:
        """The error for modes whose smallest plan, `least`, is over the limit.

        `is_found` means that the limit is not the user's, but was found when an allocation failed.
        """
        parts = ", ".join(f"{name} {format_size(n)}" for name, n in least.parts.items() if n)
        rungs = " + ".join(least.rungs.names) or "no rungs"
        at = f" at {least.sizes}" if least.sizes and least.sizes.table else ""
        advice = [f"Raise the limit, or {'give' if at else 'build for'} a smaller batch."]
        if least.tokens:
            advice = [f"Raise the limit, or keep the sequence under {least.tokens} tokens."]
        if self.has_free_sizes and not least.sizes:
            advice.append("Here a call takes the memory of the largest, so a lower max helps.")
        if any(mode.kind for mode in modes) and not self._levels:
            advice.append(f"There is no micro-batch rung: {self.why_unsplit()}.")
        if least.parts["window"] > limit / 2:
            slots = (slot for bucket in self.manifest["spans"] for slot in bucket["tensors"])
            largest = max(slots, key=byte_size)
            advice.append(f"The window has to hold {largest['name']} at once.")
        return MemoryLimitError(
            f"{' and '.join(sorted({mode.entry for mode in modes}))}{at} needs at least "
            f"{format_size(least.peak)} ({least.peak} bytes: {parts}) with {rungs}, but "
            f"{'the process can get only' if is_found else 'the memory limit is'} "
            f"{format_size(limit)} ({limit} bytes). {' '.join(advice)}",
            least.peak,
            limit,
        )

    def plans(
        self, modes: frozenset[CallMode], groups: Mapping[str, Any], encodings: Collection[str]
    ) -> Iterator[Plan]:
        """Yield the allowed plans, the fastest first.

        `groups` has each objective's param_groups, and `encodings` those that the moments are in
        now.
        """
        trains = {mode.objective for mode in modes if mode.kind}
        objectives = self.manifest["objectives"]
        variants = {
            name: variants_in_use(objectives[name], groups[name]) for name in sorted(trains)
        }
        candidates = self._candidates(bool(trains), max(map(ENCODINGS.index, [EXACT, *encodings])))
        first = candidates[0]
        if not (first.paged or first.level or first.recompute) and self._may_pack(modes):
            candidates.insert(0, first._replace(unpacked=False))
        for rungs in candidates:
            if (key := (modes, rungs, *variants.values())) not in self._plans:
                self._plans[key] = self._plan(modes, rungs, variants)
            yield self._plans[key]

    def sized(self, plan: Plan, sizes: CallSizes) -> Plan:
        """The plan for one call, which holds only the pages of the arena that it touches."""
        rungs = plan.rungs
        key = sizes, rungs.level, rungs.recompute, rungs.unpacked
        if (demand := self._recent_demands.get(key)) is None:
            demand = self._demands.of(sizes, rungs.split(sizes.program), rungs.schedule)
            self._recent_demands.keep(key, demand)
        own = {"scratch": total(demand.pages), "outputs": max(0, demand.outputs - plan.room.window)}
        return replace(plan, parts={**plan.parts, **own}, sizes=sizes, demand=demand)

    def with_cache(self, plan: Plan, tokens: int) -> Plan:
        """The plan with so many tokens of the growing bucket in memory."""
        if self.growing is None or not tokens:
            return plan
        if (size := self._cache_sizes.get(tokens)) is None:
            size = grown_size(self.manifest["spans"][self.growing], tokens)
            self._cache_sizes[tokens] = size
        reads, reserved = plan.reads | {self.growing}, {**plan.reserved, self.growing: size}
        return replace(plan.beside(cache=size), reads=reads, reserved=reserved, tokens=tokens)

    def smallest(self, plan: Plan, modes: Iterable[CallMode]) -> Plan:
        """The plan that fits the smallest call of each of the modes."""
        least = []
        for entry in sorted({mode.entry for mode in modes}):
            if entry not in self._smallest:
                programs = self._entries[entry]["programs"]
                self._smallest[entry] = list(map(CallSizes.smallest, programs))
            plans = (self.sized(plan, sizes) for sizes in self._smallest[entry])
            least.append(min(plans, key=lambda each: each.peak))
        return max(least, key=lambda each: each.peak)

    def window(self, program: Program, rungs: Rungs) -> WindowPlan | None:
        """The plan of the program's window, or None if it runs on whole buckets in memory."""
        if not rungs.paged and not (program["gradients"] and self._windows_gradients(rungs)):
            return None
        schedule = rungs.schedule(program)
        if (key := (id(schedule), rungs.paged)) not in self._windows:
            paged, late = self._pageable if rungs.paged else (), bool(self.choices.in_backward)
            self._windows[key] = WindowPlan(
                schedule["segments"], self.manifest["spans"], paged, program["gradients"], late
            )
        return self._windows[key]

    def is_last_resort(self, rungs: Rungs) -> bool:
        """Whether to take these rungs only if nothing else fits.

        Micro-batches add gradients in another order, which changes their rounding. So unless the
        user has allowed that, paging comes first.
        """
        return bool(rungs.level) and not self.choices.lossy and self.choices.pinned is None

    def _may_pack(self, modes: Collection[CallMode]) -> bool:
        """Whether packed weights can stand in for their sources, in all of these modes."""
        if not (self.choices.packs and self.packed) or self.choices.in_backward:
            return False
        rungs = Rungs(unpacked=False)
        wholes = (each for mode in modes for each in self._entries[mode.entry]["programs"])
        programs = [part for each in wholes for part in rungs.parts(each)]
        used = {n for x in programs for n in (*rungs.reads(x), *x["writes"], *x["gradients"])}
        sources = {each for n in used & self.packed.keys() for each in self.packed[n]["sources"]}
        return bool(sources) and sources.isdisjoint(used)

    def _windows_gradients(self, rungs: Rungs) -> bool:
        return bool(rungs.paged or rungs.level or self.choices.in_backward)

    def _candidates(self, trains: bool, least_lossiness: int) -> list[Rungs]:
        pinned, no_yes = self.choices.pinned, (False, True)
        levels = range(1 if self.choices.in_backward else self._levels + 1)
        if pinned is not None:
            every = itertools.product(no_yes, range(len(ENCODINGS)), levels, no_yes)
            return [r for r in itertools.starmap(Rungs, every) if set(r.names) == set(pinned)]
        if not trains:
            return [Rungs(paged) for paged in no_yes]
        # Moments that are rounded already stay so, since a wider encoding would restore nothing.
        first = 0 if self.choices.lossy is False else least_lossiness
        lossiness = range(first, len(ENCODINGS) if self.choices.lossy else first + 1)
        resident = itertools.product([False], lossiness, levels, no_yes)
        paged = itertools.product([True], lossiness[:1], levels, no_yes)
        candidates = itertools.starmap(Rungs, itertools.chain(resident, paged))
        return sorted(candidates, key=self.is_last_resort)

    def _plan(self, modes: Iterable[CallMode], rungs: Rungs, variants: Mapping[str, Any]) -> Plan:
        buckets, kinds = self.manifest["spans"], {mode.kind for mode in modes}
        programs = [each for mode in modes for each in self._entries[mode.entry]["programs"]]
        programs += [part for program in programs for part in rungs.parts(program)]
        reads = {bucket for each in programs for bucket in rungs.reads(each) + each["writes"]}
        reserved: dict[Key, int] = {s: buckets[s]["size"] for p in programs for s in p["writes"]}
        if self.growing in reserved:
            reads.remove(self.growing)
            del reserved[self.growing]
        staged = sum(reserved.values()) * bool(kinds & {ACCUMULATE, ADD})
        gradients: set[int] = set()
        for mode in (mode for mode in modes if mode.kind and not rungs.paged):
            name = mode.objective
            for position, bucket, _, rule, _ in updates_of(self.manifest["objectives"][name]):
                reserved[bucket] = size = buckets[bucket]["size"]
                variant, dtype = (
                    rule["variants"][variants[name][position]],
                    element_type(buckets[bucket]),
                )
                for moment, encoding in usable(rungs.encoding, variant, dtype).items():
                    layout = self._moments[name, moment, bucket].layout
                    reserved[name, moment, bucket] = moment_size(layout, encoding)
                if self.manifest["objectives"][name].get("averages"):
                    reserved[name, AVERAGE, bucket] = size
                if mode.kind in (ACCUMULATE, ADD):
                    reserved[name, TOTAL, bucket] = size
                if mode.kind in (GRADIENTS, ADD) or (
                    mode.kind == STEP and not self.choices.in_backward
                ):
                    gradients.add(bucket)
        reads = reads & self.written if rungs.paged else reads
        reads |= {key for key in reserved if isinstance(key, int)}
        room = Room(
            *map(max, zip(Room(), *(self._room(u.entry, rungs) for u in modes), strict=True))
        )
        staging = self._staging() if rungs.paged and kinds != {""} else 0
        totals = sum(n for key, n in reserved.items() if isinstance(key, tuple) and key[1] == TOTAL)
        packed = reads & self.packed.keys()
        parts = {
            "weights": sum(buckets[bucket]["size"] for bucket in reads - packed),
            "packed": sum(self.packed[bucket]["size"] for bucket in packed),
            "packing": max((self._packing_bytes[bucket] for bucket in packed), default=0),
            "moments": sum(n for key, n in reserved.items() if isinstance(key, tuple)) - totals,
            "gradients": sum(buckets[bucket]["size"] for bucket in gradients),
            "totals": totals + staged,
            "scratch": room.scratch,
            "optimizer": max((self._update_scratch(mode, rungs) for mode in modes), default=0),
            "window": room.window + staging * self.staged_operands * self.update_threads,
            # The window's pages are given up before the outputs are copied.
            "outputs": max(0, room.outputs - room.window),
            "workspace": self._workspace_bytes,
            "code": self._code(modes, rungs, areas=self.update_threads if staging else 0),
        }
        windows = self._windows_gradients(rungs)
        return Plan(rungs, room, staging, windows, frozenset(reads), reserved, parts)

    def _update_scratch(self, mode: CallMode, rungs: Rungs) -> int:
        if mode.kind in ("", GRADIENTS):
            return 0
        buckets, updates = (
            self.manifest["spans"],
            updates_of(self.manifest["objectives"][mode.objective]),
        )
        return max(
            tensor_update_bytes(buckets[x.bucket], x.rule, paged=rungs.paged) for x in updates
        )

    def _room(self, entry: str, rungs: Rungs) -> Room:
        rungs = rungs._replace(lossiness=0)
        if (key := (entry, rungs)) not in self._rooms:
            rooms = []
            for whole in self._entries[entry]["programs"]:
                outputs = sum(map(byte_size, whole["outputs"]))
                for program in rungs.parts(whole):
                    window = self.window(program, rungs)
                    scratch = rungs.schedule(program)["scratch_size"]
                    rooms.append(Room(scratch, window.size if window else 0, outputs))
            self._rooms[key] = Room(*map(max, zip(Room(), *rooms, strict=True)))
        return self._rooms[key]

    def _code(self, modes: Iterable[CallMode], rungs: Rungs, areas: int) -> int:
        """The bytes of the module's instances and bound calls, beyond UNPLANNED_CODE.

        There is an instance for the caller, one for the pool, and one for each staging area.
        """
        if self._code_bytes is not None:
            return max(0, self._code_bytes - UNPLANNED_CODE)
        wholes = (each for mode in modes for each in self._entries[mode.entry]["programs"])
        calls = sum(
            len(rungs.schedule(p)["segments"]) for each in wholes for p in rungs.parts(each)
        )
        instances = min(self.update_threads, 2) + areas
        size = instances * INSTANCE_BYTES * self._module_size + calls * CALL_BYTES
        return max(0, size - UNPLANNED_CODE)

    def _staging(self) -> int:
        """The bytes of one operand in a staging area."""
        buckets = [self.manifest["spans"][bucket] for bucket in self.trained]
        largest = max(min(s["size"], STAGED_ELEMENTS * element_type(s).itemsize) for s in buckets)
        return aligned(largest + 512)  # a short bucket's int8 moment can be longer than the bucket

    def _check_choices(self) -> None:
        pinned, in_backward = self.choices.pinned or (), self.choices.in_backward
        if isinstance(pinned, str) or not all(rung in RUNGS for rung in pinned):
            raise InputError(f"rungs is {pinned!r}; it must be a list from {list(RUNGS)}.")
        if in_backward not in (None, ONE_PASS, TWO_PASS):
            raise InputError(
                f"optimizer_in_backward is {in_backward!r}; choose {TWO_PASS!r} or {ONE_PASS!r}."
            )
        lossy = [rung for rung in LOSSY.values() if rung in pinned]
        if len(lossy) > (self.choices.lossy is not False):
            rival = "lossy=False" if self.choices.lossy is False else "each other"
            raise InputError(f"The rungs {lossy} conflict with {rival}.")
        if MICRO_BATCH in pinned and in_backward:
            raise InputError(
                "micro-batch keeps all gradients, which optimizer_in_backward does not."
            )
        if MICRO_BATCH in pinned and not self._levels:
            raise InputError(f"This brick has no micro-batch rung: {self.why_unsplit()}.")
        if in_backward and self.written & self.trained:
            name = self.manifest["spans"][min(self.written & self.trained)]["tensors"][0]["name"]
            raise InputError(
                f"optimizer_in_backward cannot train {name}, which a call also writes."
            )

    def why_unsplit(self) -> str:
        reasons = [objective["unsplit"] for objective in self.manifest["objectives"].values()]
        return next(filter(None, reasons), "" if reasons else "it cannot train")
