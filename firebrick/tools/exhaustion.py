"""Recognises a machine that has run out of memory, whichever library says so and however."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from firebrick.runtime.errors import FirebrickError, MemoryLimitError, VerificationError

# torch, numpy, ONNX Runtime and Python raise these as RuntimeError, ValueError and the like.
_NO_MEMORY = re.compile(
    r"can't allocate memory.*?bytes|Failed to allocate memory.*|Cannot allocate memory|bad_alloc"
    r"|Storage size calculation overflowed.*|numel: integer multiplication overflow"
    r"|Overflow when unpacking long|array is too big|Maximum allowed (dimension|size) exceeded"
    r"|can't start new thread"
)


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Raises MemoryLimitError in place of any error that goes back to a failed allocation."""
    try:
        yield
    except Exception as error:
        # Our own errors have said it already, but a check that could not run has not failed.
        is_told = isinstance(error, FirebrickError) and not isinstance(error, VerificationError)
        if not is_told and (shortage := _shortage(error)):
            raise MemoryLimitError(
                f"This machine has too little memory for that ({shortage}). "
                "Use a smaller batch or model, or free some memory."
            ) from error
        raise


def _shortage(error: BaseException | None) -> str | None:
    while error:
        if isinstance(error, MemoryError):
            return str(error) or "an allocation failed"
        if found := _NO_MEMORY.search(str(error)):
            return found[0]
        error = error.__cause__
    return None
