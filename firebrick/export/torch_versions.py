"""Which releases of torch Firebrick builds with."""

import warnings
from functools import cache

import torch

from firebrick.runtime.errors import BuildError

# The Makefile's test-torch runs both, and pyproject.toml requires the first.
OLDEST = "2.11"
NEWEST_TESTED = "2.16"


def has_torch(release: str) -> bool:
    """Whether the installed torch is this release, such as "2.14", or a later one."""
    return _release(torch.__version__) >= _release(release)


def require_supported_torch() -> None:
    if not has_torch(OLDEST):
        raise BuildError(
            f"Firebrick builds with torch {OLDEST} or later, and torch {torch.__version__} is "
            f'installed. Upgrade it with pip install "torch>={OLDEST}".'
        )


@cache
def warn_of_untested_torch() -> None:
    """Warns once in a process, however many calls it traces."""
    if _release(torch.__version__) > _release(NEWEST_TESTED):
        warnings.warn(
            f"torch {torch.__version__} is newer than {NEWEST_TESTED}, the newest that Firebrick "
            "was tested with. Leave the build's check on: it compares the brick with this torch.",
            stacklevel=2,
        )


def _release(version: str) -> tuple[int, ...]:
    """Major and minor only, so that a nightly or a patch counts as its release."""
    return tuple(int(part) for part in version.split(".")[:2])
