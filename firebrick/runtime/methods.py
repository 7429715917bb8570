"""A call of one of a brick's methods, which commits what it writes to buffers if it succeeds.

A decoder's kernels empty the processor's caches, so each line of Python around them is slow. What
does not change from token to token is worked out once.
"""

from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import StateError
from firebrick.runtime.execution.signatures import Match, Signatures
from firebrick.runtime.format.arrays import cast
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import CallMode
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.session import Session
from firebrick.runtime.state.caches import Cache
from firebrick.runtime.state.growing import Growing, capacity_of

_INT64 = np.dtype(np.int64)


class _Effects(NamedTuple):
    """What one of a method's programs changes."""

    fills_cache: bool
    is_open: bool  # its inputs reach the state that is saved
    # If it appends to the growing bucket, which of its inputs are the position and any count.
    numbers: list[int]


class MethodCall:
    def __init__(self, session: Session, cache: Cache, name: str, spec: manifest.Entry) -> None:
        self._session, self._cache, self._name = session, cache, name
        self._signatures, state = (
            Signatures(f"method {name}", spec, session.budget.device.as_input),
            session.state,
        )
        self._mode, growing = CallMode(self._signatures.name), state.catalogue.growing
        self._growing = -1 if growing is None else growing
        self._capacity = 0 if growing is None else capacity_of(state.buckets[growing])
        self._effects = {id(program): self._effects_of(program) for program in spec["programs"]}
        # The program's id and the state's generation, when it last owned all that it wrote.
        self._owned: tuple[int, int] | None = None

    def _effects_of(self, program: manifest.Program) -> _Effects:
        writes, cached, trees = (
            set(program["writes"]),
            self._cache.empty.keys(),
            program["arguments"],
        )
        names = ("position", "count") if self._growing in writes else ()
        return _Effects(
            fills_cache=not cached.isdisjoint(writes),
            is_open=bool(program["inputs"]) and not cached >= writes,
            numbers=[trees[name]["array"] for name in names if "array" in trees.get(name, {})],
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        match = self._signatures.find(args, kwargs) or self._signatures.match(args, kwargs)
        return self._session.call(self._checked, (match,), {})

    def _checked(self, match: Match) -> Any:
        (program, arrays, sizes), cache, state = match, self._cache, self._session.state
        effects = self._effects[id(program)]
        if cache.filled_at != state.revision:
            cache.require_source(self._name, state)
            cache.require_current(self._name, program, arrays, state)
            if effects.numbers and cache.filled_at is not None and state.filled:
                # Other weights made these keys, so they need not outlast a failure.
                state.replace([(self._growing, Storage(state.buckets[self._growing]["size"]))])
        if state.staged and state.staged.keys() & program["writes"]:
            raise StateError(
                f"{self._signatures.name} writes buffers that accumulated batches have yet to "
                "write; call apply_gradients or zero_grad first."
            )
        start = stop = tokens = 0
        if effects.numbers:
            filled, given = state.filled, arrays[0].shape[-1]
            start, count, *_ = *(_number(match, n) for n in effects.numbers), given
            if 0 <= start <= filled and 0 < count <= given and start + count <= self._capacity:
                stop = start + count  # the kernels refuse any other call
            # The old sequence has to outlast a failure, but a shared one is counted for its holder.
            is_shared = filled > stop and self._is_shared()
            tokens = max(stop, 0 if is_shared else filled, 1)
        arguments = match, effects, start, stop
        return self._session.run(self._mode, sizes, self._run, *arguments, tokens=tokens)

    def _is_shared(self) -> bool:
        storage = self._session.state.storages[self._growing]
        return isinstance(storage, Growing) and len(storage.holders) > 1

    def _run(
        self, workspace: Workspace, match: Match, effects: _Effects, start: int, stop: int
    ) -> Any:
        """The call's tokens go from `start` to `stop` in the growing bucket, if it has any."""
        session, state, (program, arrays, _) = self._session, self._session.state, match
        bound_program = session.execute(workspace, program, arrays, session.counter + 1)
        result, calls, copy = bound_program.result(), [session.counting()], None
        if self._owned == (id(program), state.generation):
            written = {bucket: state.storages[bucket] for bucket in program["writes"]}
        else:
            if effects.numbers and self._is_shared():
                copy = Growing(state.buckets[self._growing], state.storages[self._growing], start)
            written = {
                bucket: copy if copy and bucket == self._growing else state.writable(bucket)
                for bucket in program["writes"]
            }
            self._owned = None if copy else (id(program), state.generation)
        calls += bound_program.commit(written) if written else ()
        calls += self._cache.filling(state) if effects.fills_cache else ()
        calls += [(setattr, session.account, "is_open", True)] * effects.is_open
        if effects.numbers and isinstance(own := written[self._growing], Growing):
            calls += (
                (setattr, own, "filled", stop),
                (setattr, own, "touched", max(own.touched, stop)),
            )
        if copy:
            # It lacks the later tokens, so it replaces the shared cache only along with the commit.
            calls.append((state.replace, [(self._growing, copy)]))
            session.shielded(session.change, workspace, calls)
        else:
            session.change(workspace, calls)
        return result


def _number(match: Match, index: int) -> int:
    if (array := match.arrays[index]).dtype != _INT64:
        array = cast(np.asarray(array), _INT64, match.program["inputs"][index]["name"])
    return array.item()
