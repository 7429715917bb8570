"""The checks that have passed, in the compile cache, under all that their verdicts depend on."""

import hashlib
import json
import logging
import platform
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

import firebrick
from firebrick.compile import events
from firebrick.compile.iree import cache as stored
from firebrick.compile.targets import resolve_targets
from firebrick.export.recipe import Recipe
from firebrick.runtime import goldens
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.system.detect import runnable_devices
from firebrick.tools.verification.remembering.fingerprint import fingerprint
from firebrick.tools.verification.remembering.witness import witness

log = logging.getLogger(__name__)


def unless_passed(
    check: Callable[[], list[str]], brick: Brick, recipe: Recipe, *, streamed: bool, golden: bool
) -> list[str]:
    """Calls `check`, or else leaves the brick as the same check left it in an earlier build.

    Returns the check's doubts. `brick` is as the compiler made it. A check that fails must raise.
    """
    events.report("looking for an earlier pass")
    if not (secret := _digest_of_build(brick, recipe, [streamed, golden])):
        return check()
    key, seen = hashlib.sha256(secret).hexdigest(), None
    if masked := stored.read(key, stored.CHECK):
        header, _, archive = _masked(masked, secret).partition(b"\n")
        entry = json.loads(header)
        events.report("it has passed before; running eager to see that nothing has changed")
        if (seen := witness(recipe, brick.manifest, out_of_core=streamed)) == entry["witness"]:
            log.info("This build has passed its check before, and eager's results are the same")
            brick.manifest = entry["manifest"]
            brick.attachments |= {goldens.ATTACHMENT: Memory.of(archive)} if archive else {}
            return entry["doubts"]
        log.info("Eager's results have changed since this build was last checked")
    doubts = check()
    events.report("remembering the pass")
    if seen := seen or witness(recipe, brick.manifest, out_of_core=streamed):
        header = json.dumps(
            {"witness": seen, "manifest": brick.manifest, "doubts": doubts}
        ).encode()
        pieces = brick.attachments.get(goldens.ATTACHMENT, Storage(0)).pieces()
        data = b"".join([header, b"\n", *(bytes(piece) for _, piece in pieces)])
        stored.write(key, _masked(data, secret), stored.CHECK)
    return doubts


def _digest_of_build(brick: Brick, recipe: Recipe, options: list[bool]) -> bytes | None:
    try:
        objects = fingerprint(recipe)
    except Exception as error:  # it reads, and takes the repr of, whatever is in reach
        log.info("This check cannot be remembered: %r", error)
        return None
    devices = runnable_devices(brick.manifest["modules"])
    found = [objects, _environment(), devices, options, json.dumps(brick.manifest)]
    found += _digests(enumerate(brick.buckets))
    found += _digests(sorted(brick.moments.items())) + _digests(brick.attachments.items())
    return hashlib.sha256(ascii(found).encode()).digest()


def _masked(data: bytes, secret: bytes) -> bytes:
    """Goldens and metadata say something of a model, so reading them takes the model itself."""
    mask = hashlib.shake_256(secret).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()


def _digests(storages: Iterable[tuple[Any, Storage]]) -> list[Any]:
    found = []
    for key, storage in storages:
        digest = hashlib.sha256()
        for _, piece in () if type(storage) is Storage else storage.pieces():
            digest.update(piece.data)
        found.append((key, digest.digest()))
    return found


def _environment() -> list[Any]:
    libraries = [torch.__version__, np.__version__, version("iree-base-runtime"), sys.version]
    return [_own_source(), libraries, platform.machine(), resolve_targets(["cpu"])[0].name]


@cache
def _own_source() -> bytes:
    """It holds the tolerances too, and changes more often than the version does."""
    digest = hashlib.sha256(firebrick.__version__.encode())
    for file in sorted(Path(firebrick.__file__).parent.rglob("*.py")):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.digest()
