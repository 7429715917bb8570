"""A build that is compared with eager torch before it counts."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from firebrick.compile.pipeline import compile_recipe
from firebrick.export.exclusion import exclusive
from firebrick.export.recipe import Recipe
from firebrick.export.tensors.deferred import TEMPORARY
from firebrick.export.weights.sources import resolved, tensors_of
from firebrick.runtime.errors import BuildError, VerificationError
from firebrick.runtime.format.brick import Brick, write_brick
from firebrick.runtime.model import Model
from firebrick.runtime.report import Report, require_ok
from firebrick.runtime.system.detect import default_threads, missing_features, runnable_devices
from firebrick.runtime.system.files import PathLike, check_target
from firebrick.tools.exhaustion import explaining_exhaustion
from firebrick.tools.retargeting import require_goldens, retarget
from firebrick.tools.status import BY_BLOCKS, INCONCLUSIVE, STREAMED, VERIFIED
from firebrick.tools.verification.checks.batch_axis import mark_rows
from firebrick.tools.verification.checks.microbatch import check_splits
from firebrick.tools.verification.goldens import add_goldens
from firebrick.tools.verification.shallow_model import without_repeats
from firebrick.tools.verification.states import most_scratch, options_for, streams
from firebrick.tools.verification.verify import Verification

# The second step shows what was frozen at capture but should have changed.
LEAST_STEPS = 2
# With less than this many bytes of weights and scratch, more steps cost next to nothing.
SMALL, STEPS_IF_SMALL = 1 << 20, 4
# Streaming more bytes of weights than this through every call takes minutes.
MOST_STREAMED = 1 << 30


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
) -> Path:
    """Compile a recipe into the brick at `path`, which is left alone if anything fails.

    With `check`, a brick that this machine can run must first equal eager torch. Any other is
    marked unverified, and one whose check could show nothing is marked inconclusive. With
    `golden`, the brick holds made-up batches and digests of eager's results on them, for
    `Model.check`. `cache=False` neither reads nor writes the compile cache.

    Over 1 GiB of weights that cannot be checked in memory are checked by their distinct blocks,
    and get no goldens.

    A brick's path in place of the recipe compiles that brick for `targets`, and keeps its state.
    """
    if isinstance(recipe, str | os.PathLike):
        return retarget(recipe, path, targets, check=check, golden=golden, cache=cache)
    if not isinstance(recipe, Recipe):
        raise BuildError(f"build takes a firebrick.Recipe; got a {type(recipe).__name__}.")
    check_target(path)
    with _rare_collections():
        brick = compile_recipe(recipe := resolved(recipe), targets, cache=cache)
    mark_rows(brick.manifest, recipe)
    check_splits(brick, recipe)
    is_streamed = streams(brick.manifest, tensors_of(recipe))
    is_huge = is_streamed and sum(bucket.size for bucket in brick.buckets) > MOST_STREAMED
    golden = golden and not is_huge
    if check and not all(map(missing_features, brick.manifest["modules"])):
        report = _checked_blocks(recipe, targets, cache) if is_huge else None
        mark = BY_BLOCKS if report is not None else STREAMED if is_streamed else VERIFIED
        if report is None:
            report = _checked(brick, recipe, 1 if is_huge else _steps(brick), golden=golden)
        problem = f"The compiled model does not equal eager torch, so {path} was not written."
        require_ok(report, problem)
        brick.manifest["verification"] = INCONCLUSIVE if report.doubts else mark
        if "goldens" in brick.manifest:  # eager was compared with the first device
            require_goldens(brick, runnable_devices(brick.manifest["modules"])[1:], path)
        if report.doubts:
            advice = "Build with an example and weights that give ordinary results."
            reasons = " ".join([*report.doubts, advice])
            warnings.warn(f"{path} is marked {INCONCLUSIVE}. {reasons}", stacklevel=4)
    elif golden:
        add_goldens(brick, recipe)
    write_brick(path, brick)
    return Path(path)


def _steps(brick: Brick) -> int:
    is_small = sum(bucket.size for bucket in brick.buckets) + most_scratch(brick.manifest) < SMALL
    return STEPS_IF_SMALL if is_small else LEAST_STEPS


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """A deep model's graphs are a million objects, which Python would walk again and again."""
    young, *older = gc.get_threshold()
    gc.set_threshold(200 * young, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _checked(brick: Brick, recipe: Recipe, steps: int, *, golden: bool) -> Report:
    originals = tensors_of(recipe)
    if originals.is_large:
        # The check reads them many times, and drawing or casting them takes longer than a read.
        for index, store in enumerate(brick.buckets):
            store.copy_to(copy := TEMPORARY.zeros(store.size))
            brick.buckets[index] = copy
    with Model(brick, default_threads(), **options_for(brick.manifest, originals)) as model:
        run = Verification(model, recipe, quick=True)
        run.compare(steps)
        if golden and run.report.ok:
            add_goldens(brick, recipe, run.model, run.compare_on)
        run.explain(None, just_built=True)
    return run.report


def _checked_blocks(recipe: Recipe, targets: Sequence[str], cache: bool) -> Report | None:
    """None if no block repeats, or if the model does not run without the repeats."""
    with contextlib.suppress(BuildError, VerificationError), without_repeats(recipe) as shallow:
        if shallow:
            brick = compile_recipe(shallow, targets, cache=cache)
            mark_rows(brick.manifest, shallow)
            return _checked(brick, shallow, 1, golden=False)
    return None
