"""The generate and compile stages: from segments, which name no target, to native modules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from firebrick.compile.codegen.gpu.workgroup import EmulatedWorkgroup, Workgroup
from firebrick.compile.codegen.optimizer import average_kernel, chunk_kernels
from firebrick.compile.events import stage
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


@dataclass
class Generated:
    """One target's MLIR, and what the manifest says of it."""

    target: Target
    text: str
    description: manifest.Module


def attach_segments(brick: Brick, segments: Sequence[SegmentFunction]) -> None:
    """Stores the IR in the brick, which can then be compiled for other targets without torch."""
    brick.attachments[serialize.ATTACHMENT] = Memory.of(serialize.dumps(segments))


def needed_targets(brick: Brick, targets: Sequence[Target]) -> list[Target]:
    """A brick that has no bfloat16 does without those instructions, so more machines run it."""
    entries = manifest.entries(brick.manifest).values()
    if any(program["half"] == "bf16" for entry in entries for program in entry["programs"]):
        return list(targets)
    return list(dict.fromkeys(target.without_bf16 for target in targets))


def generate_module(
    brick: Brick, segments: Sequence[SegmentFunction], keys: StructuralKeys, target: Target
) -> Generated:
    with stage("generate", target.name) as event:
        module = _filled(_empty_module(target, keys), brick.manifest, segments)
        predict = predict_function(brick.manifest) if target.device == CPU else ""
        event.result = f"{module.text()}\n{predict}"
    description = target.module
    description["threaded"], description["spare"] = module.threaded, module.workspace
    if module.gains:
        description["gains"] = module.gains
    if module.counting:
        description["counting"] = module.counting
    return Generated(target, event.result, description)


def compile_into(brick: Brick, module: Generated, *, cache: bool) -> None:
    with stage("compile", module.target.name):
        code = compiler.compile_module(module.text, module.target, cache=cache)
    brick.attachments[module_name(module.target.name)] = Memory.of(code)
    brick.manifest["modules"].append(module.description)
    brick.manifest["iree_version"] = compiler.IREE_VERSION


def retargeted(old: Brick, targets: Sequence[Target], cache: bool) -> Brick:
    """The same brick and state, with these targets in place of its own."""
    keys = StructuralKeys()
    segments = _stored_segments(old, keys)
    former = {module_name(module["target"]) for module in old.manifest["modules"]}
    new = replace(
        old,
        manifest={**old.manifest, "modules": [], "verification": "unverified"},
        attachments={name: each for name, each in old.attachments.items() if name not in former},
    )
    for target in needed_targets(new, targets):
        compile_into(new, generate_module(new, segments, keys, target), cache=cache)
    return new


def timed_module(brick: Brick, target: Target) -> TimedModule:
    """The brick's kernels in a module that times each of them, for profiles."""
    keys = StructuralKeys()
    return _filled(TimedModule(target.unit, keys), brick.manifest, _stored_segments(brick, keys))


def _empty_module(target: Target, keys: StructuralKeys) -> IreeModule:
    if target.device == CPU:
        return IreeModule(target.unit, keys)
    return GpuModule(target.unit, keys, Workgroup if target.device == CUDA else EmulatedWorkgroup)


def _stored_segments(brick: Brick, keys: StructuralKeys) -> Sequence[SegmentFunction]:
    if serialize.ATTACHMENT not in brick.attachments:
        raise BrickError("This brick does not hold its kernels. Build it from the model's source.")
    pieces = brick.attachments[serialize.ATTACHMENT].pieces()
    return serialize.loads(b"".join(bytes(piece) for _, piece in pieces), keys)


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
