"""The speed at which threads can read memory. It needs a C compiler.

numpy and torch read too few runs at once to reach it.
"""

import ctypes
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import rounds

_SOURCE = """
typedef long long line __attribute__((vector_size(32), aligned(8)));
void read_runs(const line *memory, long bytes, long runs, line *result) {
  long length = bytes / sizeof(line) / runs / 2 * 2;
  line seen = {0};
  for (long at = 0; at < length; at += 2)
    for (long run = 0; run < runs; run++)
      seen ^= memory[run * length + at] ^ memory[run * length + at + 1];
  *result = seen;
}
"""


class Reader:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            flags = "-O2", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/a.so"
            subprocess.run(["cc", *flags], input=_SOURCE, text=True, check=True)
            self._read = ctypes.CDLL(f"{folder}/a.so").read_runs
        self._parts = np.array_split(np.arange(1 << 27), threads)
        self._pool = ThreadPoolExecutor(threads)

    def bytes_a_second(self) -> float:
        """The median over a gigabyte, with the number of runs that is fastest."""
        seconds = min(map(self._seconds, (2, 4, 8)))
        return sum(part.nbytes for part in self._parts) / seconds

    def _seconds(self, runs: int) -> float:
        def read(part: np.ndarray) -> None:
            numbers = map(ctypes.c_long, (part.nbytes, runs))
            self._read(part.ctypes, *numbers, ctypes.create_string_buffer(32))

        return statistics.median(rounds.timed(lambda _: [*self._pool.map(read, self._parts)], 0))
