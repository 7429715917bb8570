"""Asks ptxas what local memory a brick's kernels need."""

import re
import subprocess

from firebrick.runtime.format.brick import module_name
from firebrick.runtime.format.launches import LaunchModule

FRAME = re.compile(
    r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill"
)


def spilling(brick, architecture, ptxas, folder):
    """The kernels that spill or have a frame of over 64 bytes, with those sizes."""
    module = LaunchModule.decoded(brick.attachments[module_name("sm_80")].data.tobytes())
    frames = []
    for image in module.images:
        (folder / "kernels.ptx").write_bytes(image)
        command = [ptxas, f"--gpu-name={architecture}", "--verbose", "kernels.ptx"]
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        frames += [(name, *map(int, sizes)) for name, *sizes in FRAME.findall(done.stderr)]
    assert len(frames) == len(module.table["kernels"])
    return [(name, frame, *spills) for name, frame, *spills in frames if frame > 64 or any(spills)]
