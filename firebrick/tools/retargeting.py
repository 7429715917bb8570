"""A build from another brick. It needs the compiler, but neither torch nor the model's source."""

from collections.abc import Sequence
from pathlib import Path

from firebrick.compile.iree.native import retargeted
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.format.brick import Brick, read_brick, write_brick
from firebrick.runtime.goldens import without_goldens
from firebrick.runtime.model import Model
from firebrick.runtime.report import require_ok
from firebrick.runtime.state.caches import Cache
from firebrick.runtime.system.detect import default_threads, runnable_devices
from firebrick.runtime.system.files import PathLike, check_target
from firebrick.tools.status import BY_GOLDENS, INCONCLUSIVE


def retarget(
    source: PathLike,
    path: PathLike,
    targets: Sequence[str],
    *,
    check: bool,
    golden: bool,
    cache: bool,
) -> Path:
    """As `firebrick.build`. Only goldens can check the result, and a trained brick has none."""
    chosen = resolve_targets(targets)
    check_target(path)
    brick = retargeted(old := read_brick(source), chosen, cache)
    devices = runnable_devices(brick.manifest["modules"])
    if check and devices and brick.manifest.get("goldens"):
        doubts = require_goldens(brick, devices, path)
        is_blind = doubts or old.manifest["verification"] == INCONCLUSIVE
        brick.manifest["verification"] = INCONCLUSIVE if is_blind else BY_GOLDENS
    brick = Cache.of(brick).saved_brick(brick)
    write_brick(path, brick if golden else without_goldens(brick))
    return Path(path)


def require_goldens(brick: Brick, devices: Sequence[str], path: PathLike) -> list[str]:
    """Checks the goldens on each device. Returns the reasons why they could show no fault."""
    doubts: list[str] = []
    for device in devices:
        with Model(brick, default_threads(), device=device, lossy=False) as model:
            report = model.check()
        require_ok(report, f"On {device} the results miss the goldens, so {path} was not written.")
        doubts = report.doubts
    return doubts
