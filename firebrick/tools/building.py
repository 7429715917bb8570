"""A build that is compared with eager torch before it counts."""

from collections.abc import Sequence
from pathlib import Path

from firebrick.compile.pipeline import compile_recipe
from firebrick.export.recipe import Recipe
from firebrick.runtime.brick import write_brick
from firebrick.runtime.errors import BuildError, VerificationError
from firebrick.runtime.files import PathLike, check_target
from firebrick.runtime.machine import missing_features, usable_cores
from firebrick.runtime.model import Model
from firebrick.tools.verification.verify import verify_model

# The second step shows what was frozen at capture but should have changed.
CHECKED_STEPS = 2


def build(
    recipe: Recipe,
    path: PathLike,
    targets: Sequence[str] = ("cpu",),
    *,
    check: bool = True,
    cache: bool = True,
) -> Path:
    """Compile a recipe into the brick at `path`, which is left alone if anything fails.

    With `check`, a brick that this machine can run must first equal eager torch. Any other is
    marked unverified. `cache=False` neither reads nor writes the compile cache.
    """
    if not isinstance(recipe, Recipe):
        raise BuildError(f"build takes a firebrick.Recipe; got a {type(recipe).__name__}.")
    check_target(path)
    brick = compile_recipe(recipe, targets, cache=cache)
    if check and not all(map(missing_features, brick.manifest["modules"])):
        with Model(brick, usable_cores()) as model:
            report = verify_model(model, recipe, steps=CHECKED_STEPS)
        if not report.ok:
            raise VerificationError(
                f"The compiled model does not equal eager torch, so {path} was not written.\n"
                + report.summary()
            )
        brick.manifest["verification"] = "verified"
    write_brick(path, brick)
    return Path(path)
