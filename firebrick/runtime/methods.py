"""A call of one of a brick's methods, which commits what it writes to buffers if it succeeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import StateError
from firebrick.runtime.execution.bound_program import BoundProgram
from firebrick.runtime.execution.signatures import Match, Signatures
from firebrick.runtime.format.arrays import cast
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.ladder import CallMode
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.session import Session
from firebrick.runtime.state.caches import Cache
from firebrick.runtime.state.growing import Growing, capacity_of
from firebrick.runtime.system.iree import DeferredCall


class MethodCall:
    def __init__(self, session: Session, cache: Cache, name: str, spec: manifest.Entry) -> None:
        self._session, self._cache, self._name = session, cache, name
        self._signatures = Signatures(f"method {name}", spec)
        self._mode, self._growing = CallMode(self._signatures.name), session.state.catalogue.growing
        buckets = session.state.buckets
        self._capacity = 0 if self._growing is None else capacity_of(buckets[self._growing])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._session.call(self._checked, (self._signatures.match(args, kwargs),), {})

    def _checked(self, match: Match) -> Any:
        (program, arrays, sizes), cache, state = match, self._cache, self._session.state
        cache.require_source(self._name, state)
        cache.require_current(self._name, program, arrays, state)
        if state.staged.keys() & program["writes"]:
            raise StateError(
                f"{self._signatures.name} writes buffers that accumulated batches have yet to "
                "write; call apply_gradients or zero_grad first."
            )
        span, tokens = None, 0
        if (index := self._growing) in program["writes"] and index is not None:
            if state.filled and cache.filled_at not in (None, state.revision):
                state.replace([(index, Storage(state.buckets[index]["size"]))])  # it is of no use
            span, storage = self._span(program, arrays), state.storages[index]
            # The old sequence has to outlast a failure, but a shared one is counted for its holder.
            is_shared = isinstance(storage, Growing) and len(storage.holders) > 1
            tokens = max(span.stop, 0 if is_shared else state.filled, 1)
        return self._session.run(self._mode, sizes, self._run, match, span, tokens=tokens)

    def _span(self, program: manifest.Program, arrays: Sequence[np.ndarray]) -> range:
        """The tokens of the cache that the call writes. None of them, if its kernels refuse it."""

        def number(name: str) -> int:
            array = arrays[program["arguments"][name]["array"]]
            return int(array if array.dtype == np.int64 else cast(array, np.dtype(np.int64), name))

        start, given = number("position"), arrays[0].shape[-1]
        count = number("count") if "count" in program["arguments"] else given
        fits = 0 <= start <= self._session.state.filled and 0 < count <= given
        return range(start, start + count) if fits and start + count <= self._capacity else range(0)

    def _run(self, workspace: Workspace, match: Match, span: range | None) -> Any:
        session, cache, (program, arrays, _) = self._session, self._cache, match
        bound_program = session.execute(workspace, program, arrays, session.counter + 1)
        result = bound_program.result()
        calls = [session.counting(), *cache.commit(program, session.state)]
        if arrays and not cache.empty.keys() >= set(program["writes"]):
            calls.append((setattr, session.account, "is_open", True))  # inputs reach saved state
        if span is None:
            session.change(workspace, [*session.commit(bound_program), *calls])
        else:
            self._append(workspace, bound_program, span, calls)
        return result

    def _append(
        self, workspace: Workspace, program: BoundProgram, span: range, calls: list[DeferredCall]
    ) -> None:
        """Commits a call that fills the cache. Of a shared one, it copies the tokens before it."""
        session, state, index = self._session, self._session.state, self._growing or 0
        old = own = state.storages[index]
        if not isinstance(own, Growing) or len(own.holders) > 1:
            own = Growing(state.buckets[index], old, span.start)
        written = {n: own if n == index else state.writable(n) for n in program.spec["writes"]}
        calls += [(setattr, own, "filled", span.stop), *program.commit(written)]
        calls.append((setattr, own, "touched", max(own.touched, span.stop)))
        if own is old:
            return session.change(workspace, calls)
        # The copy lacks the later tokens, so it replaces the old cache only along with the commit.
        calls.append((state.replace, [(index, own)]))
        session.shielded(session.change, workspace, calls)
