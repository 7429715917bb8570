"""The points at which ranks wait for each other. Unlike `process_group`, this needs no MPI."""

from enum import IntEnum


class SyncPoint(IntEnum):
    """Ranks that reach different ones at the same time have made different calls."""

    WEIGHING = 0
    ACCUMULATING = 1
    UPDATING = 2
    COMPARING = 3
    COMMITTING = 4
    FAILING = 5
    EXITING = 6
