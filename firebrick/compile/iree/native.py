"""The stages that need no torch: from lowered programs to each target's plan and native module."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.gpu.emulation import EmulatedWorkgroup
from firebrick.compile.codegen.gpu.nvptx import NvptxWorkgroup
from firebrick.compile.events import stage
from firebrick.compile.ir.dispatches import StructuralKeys
from firebrick.compile.ir.kernel import MainOp, Matmul, QuantizedMatmul, Repack, kernels
from firebrick.compile.ir.program import Kind, Program
from firebrick.compile.ir.rule import RuleCode
from firebrick.compile.iree import compiler, cpu_step, gpu_images
from firebrick.compile.iree.entry_points import predict_function
from firebrick.compile.iree.gpu_module import GpuModule
from firebrick.compile.iree.module import IreeModule
from firebrick.compile.iree.step import chunk_kernels, whole_steps
from firebrick.compile.iree.timing import TimedModule
from firebrick.compile.planning import serialize
from firebrick.compile.planning.plans import Planned, plan_programs
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.compile.targets import INTEGERS, Target
from firebrick.runtime import manifest
from firebrick.runtime.errors import BrickError
from firebrick.runtime.format.brick import Brick, module_name
from firebrick.runtime.format.launches import Table
from firebrick.runtime.format.plans import planned_for, planned_parts
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import CUDA

Programs = Callable[[Kind], Sequence[Program]]
"""Gives all of a brick's programs, as lowered for one kind of target."""


@dataclass
class Generated:
    """One target's MLIR, and what the manifest says of it."""

    target: Target
    text: str
    description: manifest.Module
    table: Table | None = None  # a GPU's


def attach_programs(brick: Brick, programs: Programs) -> None:
    """With these and the rules, the brick can be built for other targets."""
    with stage("store"):
        stored = serialize.dump_programs({kind: programs(kind) for kind in Kind})
    brick.attachments[serialize.PROGRAMS] = Memory.of(stored)


def attach_rules(brick: Brick, rules: Mapping[str, Sequence[RuleCode]]) -> None:
    if rules:
        brick.attachments[serialize.RULES] = Memory.of(serialize.dump_rules(rules))


def build_targets(
    brick: Brick, programs: Programs, targets: Sequence[Target], *, cache: bool
) -> None:
    """Gives a brick that has no modules these. With no targets, it only gets a CPU's plan."""
    kinds = dict.fromkeys(each.kind for each in targets) or [Kind.CPU]
    planned = plan_programs(brick.manifest, {kind: programs(kind) for kind in kinds})
    if Kind.CPU in planned:
        # A profile times the very kernels of the module, which later passes might not make again.
        stored = serialize.dumps(planned[Kind.CPU].segments)
        brick.attachments[serialize.ATTACHMENT] = Memory.of(stored)
    _add_modules(brick, planned, targets, cache)


def _add_modules(
    brick: Brick, planned: Mapping[Kind, Planned], targets: Sequence[Target], cache: bool
) -> None:
    for target in needed_targets(brick, next(iter(planned.values())).segments, targets):
        own = replace(brick, manifest=planned_for(brick.manifest, target.device))
        module = generate_module(own, *planned[target.kind], target)
        compile_into(brick, module, cache=cache)


def needed_targets(
    brick: Brick, segments: Sequence[SegmentFunction], targets: Sequence[Target]
) -> list[Target]:
    """A brick does without the extensions that it has no use for, so more machines run it."""
    entries = manifest.entries(brick.manifest).values()
    kinds = {program["half"] for entry in entries for program in entry["programs"]}
    main_ops = (each for segment in segments for each in _main_ops(segment))
    rounds = any(isinstance(each, QuantizedMatmul) and each.rounds for each in main_ops)
    return list(dict.fromkeys(each.needed_for(*kinds, *[INTEGERS] * rounds) for each in targets))


def generate_module(
    brick: Brick, segments: Sequence[SegmentFunction], keys: StructuralKeys, target: Target
) -> Generated:
    description, table = target.module, None
    with stage("generate", target.name) as event:
        if target.gpu:
            gpu = target.gpu
            if gpu.tensor_cores and brick.manifest.get("precision") == manifest.TF32:
                gpu, description["tf32"] = replace(gpu, tf32=True), True
            builder = NvptxWorkgroup if target.device == CUDA else EmulatedWorkgroup
            _fill(launches := GpuModule(gpu, keys, builder), brick, segments)
            event.result, table = gpu_images.sources_of(launches, target)
            description["spare"] = launches.workspace
        else:
            _fill(module := IreeModule(target.unit, keys), brick, segments)
            event.result = f"{module.text()}\n{predict_function(brick.manifest)}"
            description["threaded"] = module.threaded
            if module.gains:
                description["gains"] = module.gains
    return Generated(target, event.result, description, table)


def compile_into(brick: Brick, module: Generated, *, cache: bool) -> None:
    with stage("compile", module.target.name):
        if module.table:
            code = gpu_images.compile_images(module.text, module.table, module.target, cache=cache)
        else:
            code = compiler.compile_module(module.text, module.target, cache=cache)
    brick.attachments[module_name(module.target.name)] = Memory.of(code)
    brick.manifest["modules"].append(module.description)
    brick.manifest["iree_version"] = compiler.IREE_VERSION


def retargeted(old: Brick, targets: Sequence[Target], cache: bool) -> Brick:
    """The same brick and state, with these targets in place of its own."""
    former = {module_name(module["target"]) for module in old.manifest["modules"]}
    new = replace(
        old,
        manifest={**copy.deepcopy(old.manifest), "modules": [], "verification": "unverified"},
        attachments={name: each for name, each in old.attachments.items() if name not in former},
    )
    if serialize.PROGRAMS in old.attachments:
        programs = serialize.load_programs(_stored(old, serialize.PROGRAMS))
        numbers = range(min(map(len, programs.values())))
        if any(part.get("lowered") not in numbers for part in planned_parts(new.manifest)):
            raise BrickError("This brick lacks one of its programs. Build it from its source.")
        new.attachments.pop(serialize.ATTACHMENT, None)
        build_targets(new, programs.__getitem__, targets, cache=cache)
    else:  # format 1 has only a CPU's segments, which any target can run
        keys = StructuralKeys()
        _add_modules(
            new, dict.fromkeys(Kind, Planned(_stored_segments(old, keys), keys)), targets, cache
        )
    return new


def timed_module(brick: Brick, target: Target) -> TimedModule:
    """The brick's kernels in a module that times each of them, for profiles."""
    keys = StructuralKeys()
    module = TimedModule(target.unit, keys)
    _fill(module, brick, _stored_segments(brick, keys))
    return module


def _stored_segments(brick: Brick, keys: StructuralKeys) -> Sequence[SegmentFunction]:
    if serialize.ATTACHMENT not in brick.attachments:
        raise BrickError("This brick does not hold its kernels. Build it from the model's source.")
    return serialize.loads(_stored(brick, serialize.ATTACHMENT), keys)


def _main_ops(segment: SegmentFunction) -> list[MainOp | None]:
    return [each.main_op for each in kernels([x.statement for x in segment.dispatches])]


def _has_panels(segment: SegmentFunction) -> bool:
    return any(isinstance(each, Matmul | Repack) and each.panels for each in _main_ops(segment))


def _stored(brick: Brick, name: str) -> bytes:
    return b"".join(bytes(piece) for _, piece in brick.attachments[name].pieces())


def _fill(
    module: IreeModule | GpuModule, brick: Brick, segments: Sequence[SegmentFunction]
) -> None:
    """Adds the segments, the pieces of each step, and the whole steps."""
    for segment in segments:
        if not (isinstance(module, GpuModule) and _has_panels(segment)):  # a GPU never packs
            module.add_segment(segment)
    has_rules = serialize.RULES in brick.attachments
    codes = serialize.load_rules(_stored(brick, serialize.RULES)) if has_rules else {}
    pieces = chunk_kernels(module.blocks, brick.manifest, codes)
    for kernel in pieces.values():
        module.add_chunk_function(kernel)
    for step in whole_steps(brick.manifest, pieces):
        if isinstance(module, GpuModule):
            module.add_step(step)
        else:
            cpu_step.add_step(module, step)
