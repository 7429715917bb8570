"""From segments, which name no target, to a brick's native modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from firebrick.compile.codegen.gpu.workgroup import EmulatedWorkgroup, Workgroup
from firebrick.compile.codegen.optimizer import average_kernel, chunk_kernels
from firebrick.compile.ir.dispatches import StructuralKeys
from firebrick.compile.iree import compiler
from firebrick.compile.iree.entry_points import predict_function
from firebrick.compile.iree.gpu_module import GpuModule
from firebrick.compile.iree.module import IreeModule
from firebrick.compile.iree.timing import TimedModule
from firebrick.compile.planning import serialize
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.compile.targets import Target
from firebrick.runtime import manifest
from firebrick.runtime.errors import BrickError
from firebrick.runtime.format.brick import Brick, module_name
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import CPU, CUDA

AnyModule = TypeVar("AnyModule", bound=IreeModule)


def add_modules(
    brick: Brick,
    segments: Sequence[SegmentFunction],
    structural_keys: StructuralKeys,
    targets: Sequence[Target],
    cache: bool,
) -> None:
    brick.manifest["iree_version"] = compiler.IREE_VERSION
    entries = manifest.entries(brick.manifest).values()
    if not any(program["half"] == "bf16" for entry in entries for program in entry["programs"]):
        targets = list(dict.fromkeys(target.without_bf16 for target in targets))
    for target in targets:
        module = _filled(_empty_module(target, structural_keys), brick.manifest, segments)
        served = predict_function(brick.manifest) if target.device == CPU else ""
        code = compiler.compile_module(f"{module.text()}\n{served}", target, cache=cache)
        brick.attachments[module_name(target.name)] = Memory.of(code)
        described = target.module
        described["threaded"], described["spare"] = module.threaded, module.workspace
        brick.manifest["modules"].append(described)


def retargeted(old: Brick, targets: Sequence[Target], cache: bool) -> Brick:
    """The same brick and state, with these targets in place of its own."""
    segments = _segments(old, structural_keys := StructuralKeys())
    former = {module_name(module["target"]) for module in old.manifest["modules"]}
    new = replace(
        old,
        manifest={**old.manifest, "modules": [], "verification": "unverified"},
        attachments={name: each for name, each in old.attachments.items() if name not in former},
    )
    add_modules(new, segments, structural_keys, targets, cache)
    return new


def timed_module(brick: Brick, target: Target) -> TimedModule:
    segments = _segments(brick, structural_keys := StructuralKeys())
    return _filled(TimedModule(target.unit, structural_keys), brick.manifest, segments)


def _empty_module(target: Target, structural_keys: StructuralKeys) -> IreeModule:
    if target.device == CPU:
        return IreeModule(target.unit, structural_keys)
    return GpuModule(
        target.unit, structural_keys, Workgroup if target.device == CUDA else EmulatedWorkgroup
    )


def _segments(brick: Brick, structural_keys: StructuralKeys) -> Sequence[SegmentFunction]:
    if serialize.ATTACHMENT not in brick.attachments:
        raise BrickError("This brick does not hold its kernels. Build it from the model's source.")
    pieces = brick.attachments[serialize.ATTACHMENT].pieces()
    return serialize.loads(b"".join(bytes(piece) for _, piece in pieces), structural_keys)


def _filled(
    module: AnyModule, description: manifest.Manifest, segments: Sequence[SegmentFunction]
) -> AnyModule:
    for segment in segments:
        module.add_segment(segment)
    updates = {
        (
            objective["optimizer"],
            manifest.element_type(description["spans"][updated["span"]]),
            objective.get("averages", False),
        )
        for objective in description["objectives"].values()
        for updated in objective["updated"]
    }
    kernels = {
        kernel.name: kernel
        for optimizer, dtype, averages in sorted(updates)
        for kernel in (
            *chunk_kernels(optimizer, dtype, module.blocks),
            *([average_kernel(dtype, module.blocks)] if averages else []),
        )
    }
    for kernel in kernels.values():
        module.add_chunk_function(kernel)
    return module
