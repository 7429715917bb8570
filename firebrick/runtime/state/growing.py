"""The bucket of a decoder's keys and values, which takes memory only for the tokens that it has.

Its tensors are [rows, heads, tokens, width], so a sequence is the start of one run for each head.
"""

import mmap
from collections.abc import Iterator

import numpy as np

from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.manifest import Bucket, Manifest
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.system.platform import OS

# A plan has room for a whole number of steps, so that it lasts for many calls. A step is so many
# tokens, or such a share of a long sequence.
STEP_TOKENS, STEP_SHARE = 64, 16


def growing_bucket(manifest: Manifest) -> int | None:
    return next((n for n, bucket in enumerate(manifest["spans"]) if bucket.get("grows")), None)


def capacity_of(bucket: Bucket) -> int:
    return max(slot["shape"][2] for slot in bucket["tensors"])


def planned_tokens(tokens: int) -> int:
    step = max(STEP_TOKENS, (1 << tokens.bit_length()) // (2 * STEP_SHARE))
    return tokens + -tokens % step


def runs_of(bucket: Bucket, tokens: int) -> Iterator[tuple[int, int, int]]:
    """Each head's first byte, the end of its first `tokens`, and its own end."""
    for slot in bucket["tensors"]:
        rows, heads, capacity, width = slot["shape"]
        token = width * np.dtype(slot["dtype"]).itemsize
        for head in range(rows * heads):
            start = slot["offset"] + head * capacity * token
            yield start, start + min(tokens, capacity) * token, start + capacity * token


def grown_size(bucket: Bucket, tokens: int) -> int:
    """The bytes of the pages that hold so many tokens."""
    page, runs = mmap.PAGESIZE, runs_of(bucket, tokens) if tokens else ()
    return min(
        sum(stop + -stop % page - start + start % page for start, stop, _ in runs), bucket["size"]
    )


def filled_of(storage: Storage, bucket: Bucket) -> int:
    """How many of the storage's tokens belong to its sequence, or may do so."""
    if isinstance(storage, Growing | Folded):
        return storage.filled
    return 0 if type(storage) is Storage else capacity_of(bucket)


class Growing(Memory):
    """Starts with the first `filled` tokens of `source`. Calls have written `touched` tokens."""

    def __init__(self, bucket: Bucket, source: Storage, filled: int) -> None:
        super().__init__(*OS.reserve_addresses(bucket["size"]), bucket["size"])
        self._bucket, self.filled, self.touched = bucket, filled, filled
        for start, stop, _ in runs_of(bucket, filled) if filled else ():
            source.read(start, self.data[start:stop])

    @property
    def resident_size(self) -> int:
        return grown_size(self._bucket, self.touched)

    def trim(self, tokens: int) -> None:
        """Gives back the pages that lie wholly past so many tokens, and past the sequence."""
        if self.touched > (tokens := max(tokens, self.filled)):
            for _, stop, end in runs_of(self._bucket, tokens):
                first, last = stop + -stop % mmap.PAGESIZE, end - end % mmap.PAGESIZE
                if first < last:
                    self.part(first, last - first).release()
            self.touched = tokens


class Folded(Storage):
    """A growing bucket's sequence in the spill file, with its runs back to back."""

    def __init__(self, bucket: Bucket, source: Growing, spill: Spill) -> None:
        super().__init__(source.size)
        self.filled, self._runs = source.filled, np.array([*runs_of(bucket, source.filled)])[:, :2]
        self._places = np.append(0, np.diff(self._runs).cumsum())
        self._stored = spill.room(int(self._places[-1]))
        for (start, stop), at in zip(self._runs.tolist(), self._places.tolist(), strict=False):
            self._stored.write(at, source.data[start:stop])

    def read(self, start: int, out: np.ndarray) -> None:
        out[:] = 0
        clipped = self._runs.clip(start, start + out.size)
        for n in np.flatnonzero(np.diff(clipped)):
            first, last = clipped[n].tolist()
            at = int(self._places[n] + first - self._runs[n, 0])
            self._stored.read(at, out[first - start : last - start])
