"""The compiled programs behind a jitted module or function, by the kind and sizes of a call."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from firebrick.export.exclusion import exclusive
from firebrick.export.pytrees import parameter_names
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.torch_compat import (
    dispatch_mode_count,
    function_mode_count,
    in_forward_mode,
    in_func_transform,
    tree_leaves,
)
from firebrick.runtime.execution.shapes import Recent
from firebrick.runtime.system.detect import MAX_THREADS
from firebrick.tools.jit.forms import Form, History, Lengths

_log = logging.getLogger(__name__)

# Something that is changed this often would spend longer compiling than it could gain.
MOST_RECOMPILES = 8
_MOST_NARROWINGS = 4

Compiled = TypeVar("Compiled")


@dataclass
class JitStats:
    """Counts of calls. Each call is a hit, a miss or a fallback.

    `free` has an entry for each kept program with free sizes: the least and the greatest length of
    each free axis, under a name such as "x.shape[0]". Axes that must be equal share one name.
    `reasons` counts the calls that ran in eager torch, wholly or in part, by why they did. `rungs`
    are those that the latest compiled call took to fit its memory limit.
    """

    hits: int = 0  # ran compiled code
    misses: int = 0  # compiled it
    fallbacks: int = 0  # ran eager torch
    free: list[dict[str, tuple[int, int]]] = field(default_factory=list, compare=False)
    reasons: dict[str, int] = field(default_factory=dict, compare=False)
    rungs: list[str] = field(default_factory=list, compare=False)


class Options(NamedTuple):
    cache_size: int
    threads: int | None
    memory_limit: int | None

    @property
    def thread_count(self) -> int:
        return min(self.threads or torch.get_num_threads(), MAX_THREADS)


@dataclass(eq=False)
class Entry:
    kind: Hashable
    form: Form
    compiled: Any  # or why not
    free: dict[str, tuple[int, int]]
    recompiles: int = 0
    is_last_resort: bool = False


class Kind:
    """The calls that differ only in their sizes."""

    def __init__(self, lengths: Lengths) -> None:
        self.history, self.entries = History(lengths), list[Entry]()
        self._by_lengths = Recent()

    def taking(self, lengths: Lengths) -> list[Entry]:
        """Those with fixed sizes come first, since they are faster, and then the newest."""
        if (found := self._by_lengths.get(lengths)) is None:
            taking = (entry for entry in reversed(self.entries) if entry.form.takes(lengths))
            found = sorted(taking, key=lambda entry: (entry.is_last_resort, bool(entry.free)))
            self._by_lengths.keep(lengths, found)
        return found

    def replace(self, entries: list[Entry]) -> None:
        self.entries, self._by_lengths = entries, Recent()


class Eager(Exception):
    """Why a call is left to torch."""


class _Inlining(threading.local):
    is_on = False


_inlining = _Inlining()


@contextmanager
def inlining() -> Iterator[None]:
    """Inside, whatever is jitted runs as its own Python, and so becomes part of its caller."""
    before, _inlining.is_on = _inlining.is_on, True
    try:
        yield
    finally:
        _inlining.is_on = before


class Cache:
    """Counts the calls of `target`, and keeps its programs. A subclass makes and runs them."""

    def __init__(self, target: Callable[..., Any], name: str, options: Options) -> None:
        self.target, self.options, self.counts = target, options, JitStats()
        self.lock, self._name = threading.RLock(), name
        self.kinds: dict[Hashable, Kind] = {}
        self.entries: OrderedDict[Entry, None] = OrderedDict()  # the least recently used first

    @property
    def stats(self) -> JitStats:
        free = [dict(entry.free) for entry in list(self.entries) if entry.free]
        counts = self.counts
        return replace(counts, free=free, reasons=dict(counts.reasons), rungs=list(counts.rungs))

    def call(self, args: Any, kwargs: Any) -> Any:
        if _inlining.is_on:
            return self.target(*args, **kwargs)
        if _is_transformed():
            # Avoid the cache's lock: a build that traces this call holds `exclusive`, for which the
            # thread that has the cache's lock may be waiting.
            with exclusive():
                self.fall_back("the call is being traced or transformed.")
                return self.target(*args, **kwargs)
        with self.lock:
            try:
                return self.compiled_call(args, kwargs)
            except Eager as reason:
                self.fall_back(str(reason))
            # Under the lock, as the model holds stand-ins while another thread compiles it.
            return self.target(*args, **kwargs)

    def compiled_call(self, args: Any, kwargs: Any) -> Any:
        """Raises Eager, with nothing changed, to leave the call to torch."""
        raise NotImplementedError

    def kind_with(self, key: Hashable, lengths: Lengths) -> Kind:
        """The kind, which now knows of these lengths. A new one lasts only if it gets an entry."""
        kind = self.kinds.get(key) or Kind(lengths)
        kind.history.add(lengths)
        return kind

    def keep(self, kind: Kind, new: Entry) -> None:
        """Adds the entry, and drops the least recently used one if there is no room."""
        self.kinds[new.kind], self.entries[new] = kind, None
        kind.replace([*kind.entries, new])
        if len(self.entries) > self.options.cache_size:
            self.drop(next(iter(self.entries)))

    def drop(self, entry: Entry) -> None:
        kind = self.kinds[entry.kind]
        del self.entries[entry]
        kind.replace([each for each in kind.entries if each is not entry])
        if not kind.entries:
            del self.kinds[entry.kind]

    def fall_back(self, reason: str) -> None:
        self.counts.fallbacks += 1
        self.note(reason, "runs in eager torch")

    def note(self, reason: str, consequence: str) -> None:
        reasons = self.counts.reasons
        reasons[reason] = reasons.get(reason, 0) + 1
        if reasons[reason] == 1:
            _log.warning("%s %s: %s", self._name, consequence, reason)


def widest(
    build: Callable[[Form], Compiled], history: History, lengths: Lengths
) -> tuple[Form, Compiled]:
    """Compiles with as many free sizes as the model allows. Raises if fixed ones fail too."""
    form, tight = history.form(lengths), history.form(lengths, tight=True)
    for _ in range(_MOST_NARROWINGS):
        if not form.free:
            break
        try:
            return form, build(form)
        except Exception as error:
            _log.info("These free sizes are not compiled: %s", error)
            if isinstance(error, FreeSizeError):
                history.note_refusal(error.ranges, form)
                form = form.narrowed(error.ranges, lengths)
            elif isinstance(error, MemoryError) and not tight.covers(form):
                form = tight
            else:
                break
    compiled = build(Form.fixed(lengths))
    history.stays_fixed |= bool(form.free)
    return Form.fixed(lengths), compiled


def named_ranges(form: Form, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, tuple[int, int]]:
    """The ranges of the form's free axes, by their names in the call."""
    if not form.free:
        return {}
    axes = [f"{label}.shape[{axis}]" for label, tensor in tensors for axis in range(tensor.ndim)]
    free = form.free
    return {
        " = ".join(axes[other] for other in free if free[other] == span): (span.low, span.high)
        for span in free.values()
    }


def named_tensors(
    function: Callable[..., Any], args: Any, kwargs: Any, leaves_of: Any = tree_leaves
) -> Iterator[tuple[str, Tensor]]:
    try:
        names = parameter_names(function, len(args))
    except (TypeError, ValueError):  # a builtin has no signature
        names = [f"arg{number}" for number in range(len(args))]
    for name, value in (*zip(names, args, strict=True), *kwargs.items()):
        tensors = [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]
        for number, tensor in enumerate(tensors):
            yield name if tensor is value else f"{name}[{number}]", tensor


def lengths_of(leaves: list[Any]) -> Lengths:
    return tuple([length for leaf in leaves if isinstance(leaf, Tensor) for length in leaf.shape])


def tensor_signature(tensor: Tensor) -> Hashable:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Eager(f"an argument is a {type(tensor).__name__}.")
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        raise Eager("an argument is not a dense tensor on the CPU.")
    # A free size is at least 1, so calls with an empty axis are a kind of their own.
    return tensor.dtype, *map(bool, tensor.shape)


def _is_transformed() -> bool:
    return bool(
        dispatch_mode_count()
        or function_mode_count()
        or in_func_transform()
        or in_forward_mode()
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
    )
