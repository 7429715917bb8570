"""What this machine can run."""

import os
import platform

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from firebrick.runtime.errors import BrickError
from firebrick.runtime.manifest import Module


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def missing_features(module: Module) -> list[str]:
    """What the module needs and this machine lacks, in numpy's names for CPU features."""
    if platform.machine().replace("arm64", "aarch64") != module["machine"]:
        return [f"an {module['machine']} processor"]
    return [feature for feature in module["features"] if not __cpu_features__.get(feature)]


def best_module(modules: list[Module]) -> Module:
    """The runnable module that uses the most features. Any other could die with SIGILL."""
    runnable = [module for module in modules if not missing_features(module)]
    if not runnable:
        needs = "; ".join(f"{m['target']} needs {', '.join(missing_features(m))}" for m in modules)
        raise BrickError(
            f"This machine can run none of the brick's targets: {needs}. "
            'Build it here with targets=["cpu"].'
        )
    return max(runnable, key=lambda module: len(module["features"]))
