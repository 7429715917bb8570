"""A build that is compared with eager torch before it counts."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from firebrick.compile.pipeline import build_brick, compile_recipe
from firebrick.export.exclusion import exclusive
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import TEMPORARY
from firebrick.export.weights.sources import resolved, tensors_of
from firebrick.runtime.errors import BuildError, VerificationError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.manifest import CUDA
from firebrick.runtime.model import Model
from firebrick.runtime.report import Report, require_ok
from firebrick.runtime.system.detect import default_threads, missing_features, runnable_devices
from firebrick.runtime.system.files import PathLike, check_target
from firebrick.tools.exhaustion import explaining_exhaustion
from firebrick.tools.narrowing import narrowing
from firebrick.tools.progress import showing_progress
from firebrick.tools.retargeting import require_goldens, retarget
from firebrick.tools.status import BY_BLOCKS, INCONCLUSIVE, STREAMED, VERIFIED
from firebrick.tools.verification import mapped_memory
from firebrick.tools.verification.checks.batch_axis import mark_rows
from firebrick.tools.verification.checks.microbatch import check_splits
from firebrick.tools.verification.goldens import add_goldens
from firebrick.tools.verification.remembering.passes import unless_passed
from firebrick.tools.verification.shallow_model import without_repeats
from firebrick.tools.verification.short_caches import short_caches
from firebrick.tools.verification.states import (
    MOST_STREAMED,
    is_out_of_core,
    memory_for,
    most_scratch,
    options_for,
    weights_of,
)
from firebrick.tools.verification.verify import SMALL, Verification

# Only a second step shows a value that capture froze, but that should have changed.
LEAST_STEPS = 2
STEPS_IF_SMALL = 4


@explaining_exhaustion()
@exclusive()
def build(
    recipe: Recipe | PathLike,
    path: PathLike,
    targets: Sequence[str] = ("cpu",),
    *,
    check: bool = True,
    golden: bool = True,
    cache: bool = True,
    progress: bool = True,
) -> Path:
    """Compiles a recipe into a brick, and checks that against eager torch.

    The brick is marked unverified if it is not checked, as when this machine can run none of its
    targets, and inconclusive, with a warning, if the check could have shown no fault. A model with
    over 1 GiB of weights that cannot be checked in memory is checked by its distinct blocks, and
    gets no goldens.

    Args:
        recipe: What to compile; its model is left unchanged. Or the path of a brick, which is then
            compiled for `targets` with its state kept.
        path: The brick to write. It is left as it was if anything fails.
        targets: The processors to compile for: "cpu" (this machine's), "x86-64-v2", "x86-64-v3",
            "x86-64-v4", "aarch64", "cuda", or a processor's name such as "znver4".
        check: Whether the brick must equal eager torch before it is written.
        golden: Whether the brick holds made-up batches and digests of eager's results on them,
            which `Model.check` compares with.
        cache: Whether to read and write the compile cache. It also remembers the checks that have
            passed, so that an unchanged build needs only a short one.
        progress: Whether to show the stages on stderr, if that is a terminal.

    Returns:
        `path`, as a Path.

    Raises:
        UnsupportedError: The model does what cannot be compiled. It lists each source line.
        VerificationError: The brick's results differ from eager's. Its `report` says where.
        BuildError: The recipe or a target is invalid, or the compiler could not run.
        FileError: `path` cannot be written.
    """
    if isinstance(recipe, str | os.PathLike):
        with showing_progress(wanted=progress):
            return retarget(recipe, path, targets, check=check, golden=golden, cache=cache)
    if not isinstance(recipe, Recipe):
        raise BuildError(f"build takes a firebrick.Recipe; got a {type(recipe).__name__}.")
    check_target(path)

    def attempt(recipe: Recipe) -> None:
        checking = partial(_check, recipe, path, targets, compare=check, golden=golden, cache=cache)
        build_brick(recipe, path, targets, checking, cache=cache)

    with showing_progress(wanted=progress):
        narrowing(attempt, resolved(recipe))
    return Path(path)


def _check(
    recipe: Recipe,
    path: PathLike,
    targets: Sequence[str],
    brick: Brick,
    *,
    compare: bool,
    golden: bool,
    cache: bool,
) -> None:
    """The check stage. It records its status in the brick, and adds the goldens."""
    mark_rows(brick.manifest, recipe)
    originals = tensors_of(recipe)
    is_streamed = is_out_of_core(brick.manifest, originals)
    is_huge = is_streamed and weights_of(brick.manifest) > MOST_STREAMED
    golden = golden and not is_huge

    def check_in_full() -> list[str]:
        check_splits(brick, recipe)
        report = _checked_blocks(recipe, targets, cache) if is_huge else None
        status = BY_BLOCKS if report is not None else STREAMED if is_streamed else VERIFIED
        if report is None:
            report = _checked(brick, recipe, 1 if is_huge else _steps(brick), golden=golden)
        problem = f"The compiled model does not equal eager torch, so {path} was not written."
        require_ok(report, problem)
        brick.manifest["verification"] = INCONCLUSIVE if report.doubts else status
        # The figures come from the example, of which a private brick must say nothing.
        if report.quantization_cost and not any(x.privacy for x in recipe.objectives.values()):
            brick.manifest["quantization_cost"] = report.quantization_cost
        if "goldens" in brick.manifest:  # eager was compared with the first device
            require_goldens(brick, runnable_devices(brick.manifest["modules"])[1:], path)
        return report.doubts

    with short_caches(recipe.model, brick.manifest), _room_for_check(brick, originals):
        if not compare or all(map(missing_features, brick.manifest["modules"])):
            check_splits(brick, recipe)
            if golden:
                add_goldens(brick, recipe)
            return
        if cache and not is_huge and _is_worth_remembering(brick):
            doubts = unless_passed(
                check_in_full, brick, recipe, streamed=is_streamed, golden=golden
            )
        else:
            doubts = check_in_full()
    if doubts:
        advice = "Build with an example and weights that give ordinary results."
        reasons = " ".join([*doubts, advice])
        warnings.warn(f"{path} is marked {INCONCLUSIVE}. {reasons}", stacklevel=8)


def _is_small(brick: Brick) -> bool:
    return weights_of(brick.manifest) + most_scratch(brick.manifest) < SMALL


def _steps(brick: Brick) -> int:
    return STEPS_IF_SMALL if _is_small(brick) else LEAST_STEPS


def _is_worth_remembering(brick: Brick) -> bool:
    """A small check costs no more than recalling it. A GPU's driver could change unseen."""
    return not _is_small(brick) and CUDA not in runnable_devices(brick.manifest["modules"])


@contextlib.contextmanager
def _room_for_check(brick: Brick, originals: ModelTensors) -> Iterator[None]:
    with memory_for(brick.manifest, originals):
        if memory := mapped_memory.active():
            _move(brick.buckets, memory.zeros)
            _move(brick.moments, memory.zeros)
        yield


def _checked(brick: Brick, recipe: Recipe, steps: int, *, golden: bool) -> Report:
    originals = tensors_of(recipe)
    if originals.is_large:
        # The check reads them many times, and drawing or casting them takes longer than a read.
        _move(brick.buckets, TEMPORARY.zeros)
    with Model(brick, default_threads(), **options_for(brick.manifest, originals)) as model:
        run = Verification(model, recipe, quick=True)
        run.compare(steps)
        if golden and run.report.ok:
            add_goldens(brick, recipe, run.model, run.compare_on)
        run.explain(None, just_built=True)
    return run.report


def _move(storages: Any, zeros: Callable[[int], Storage]) -> None:
    """Replaces each storage in a list or a dict with a copy, one at a time."""
    for key in storages if isinstance(storages, dict) else range(len(storages)):
        if type(storages[key]) is not Storage:
            storages[key].copy_to(copy := zeros(storages[key].size))
            storages[key] = copy


def _checked_blocks(recipe: Recipe, targets: Sequence[str], cache: bool) -> Report | None:
    """Checks the model without its repeated blocks. None if it has none, or needs them to run."""
    with contextlib.suppress(BuildError, VerificationError), without_repeats(recipe) as shallow:
        if shallow:
            brick = compile_recipe(shallow, targets, cache=cache)
            mark_rows(brick.manifest, shallow)
            with _room_for_check(brick, tensors_of(shallow)):
                return _checked(brick, shallow, 1, golden=False)
    return None
