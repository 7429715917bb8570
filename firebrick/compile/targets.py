"""The processors that a brick can be built for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.cpu.vector_unit import (
    AMX,
    AVX2,
    AVX512,
    AVX512_BF16,
    AVX512_VNNI,
    AVX_VNNI,
    NEON,
    NEON_BF16,
    NEON_DOT,
    SSE,
    VectorUnit,
)
from firebrick.compile.codegen.gpu.hardware import AMPERE, VOLTA, Gpu
from firebrick.compile.ir.program import Kind
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import CPU, CUDA, EMULATED, Module
from firebrick.runtime.system.detect import best_module

BF16, INTEGERS = "bf16", "integers"


@dataclass(frozen=True)
class Target:
    name: str
    machine: str
    architecture: str  # LLVM's name
    features: tuple[str, ...]  # as `runtime.system.detect` detects them
    unit: VectorUnit
    device: str = CPU
    parent: str | None = None  # the target to which this one adds instructions
    multiplies: str | None = None  # what those are for: BF16 or INTEGERS
    extensions: tuple[str, ...] = ()  # LLVM's names for all that has been added
    gpu: Gpu | None = None

    def needed_for(self, *kinds: str | None) -> "Target":
        """This target without the instructions that these do not use, so more machines run it."""
        if self.parent is None or self.multiplies in kinds:
            return self
        return TARGETS[self.parent].needed_for(*kinds)

    def extended(
        self, name: str, multiplies: str, unit: VectorUnit, features: Mapping[str, str]
    ) -> "Target":
        """`features` maps the runtime's name for each further extension to LLVM's."""
        return replace(
            self,
            name=name,
            features=(*self.features, *features),
            unit=unit,
            parent=self.name,
            multiplies=multiplies,
            extensions=(*self.extensions, *features.values()),
        )

    @property
    def kind(self) -> Kind:
        return Kind.CPU if self.device == CPU else Kind.GPU

    @property
    def module(self) -> Module:
        return {
            "target": self.name,
            "device": self.device,
            "machine": self.machine,
            "features": list(self.features),
            "threaded": [],
            "spare": 0,
        }

    @property
    def flags(self) -> list[str]:
        """The flags that select this target in IREE's compiler."""
        if self.device == CUDA:
            return ["--iree-hal-target-device=cuda", f"--iree-cuda-target={self.architecture}"]
        extensions = ",".join(f"+{name}" for name in self.extensions)
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.machine}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={self.architecture}",
            *[f"--iree-llvmcpu-target-cpu-features={extensions}"] * bool(extensions),
            f"--iree-llvmcpu-stack-allocation-limit={self.unit.stack_bytes}",
            "--iree-llvmcpu-debug-symbols=false",
            "--iree-llvmcpu-link-ukernel-bitcode=false",
            "--iree-hal-link-executables=false",  # LLVM compiles a linked one on a single thread
        ]


_V2 = ("SSSE3", "SSE41", "SSE42", "POPCNT")
_V3 = Target("x86-64-v3", "x86_64", "x86-64-v3", (*_V2, "AVX", "AVX2", "FMA3", "F16C"), AVX2)
_V4 = Target("x86-64-v4", "x86_64", "x86-64-v4", (*_V3.features, "AVX512_SKX"), AVX512)
_VNNI = _V4.extended("x86-64-v4-vnni", INTEGERS, AVX512_VNNI, {"AVX512VNNI": "avx512vnni"})
_BF16 = _VNNI.extended("x86-64-v4-bf16", BF16, AVX512_BF16, {"AVX512BF16": "avx512bf16"})
_ARM = Target("aarch64", "aarch64", "generic", (), NEON)
_DOT = _ARM.extended("aarch64-dotprod", INTEGERS, NEON_DOT, {"ASIMDDP": "dotprod"})
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, SSE),
        _V3,
        _V3.extended("x86-64-v3-vnni", INTEGERS, AVX_VNNI, {"AVX_VNNI": "avxvnni"}),
        _V4,
        _VNNI,
        _BF16,
        _BF16.extended(
            "x86-64-v4-amx", BF16, AMX, {"AMX_TILE": "amx-tile", "AMX_BF16": "amx-bf16"}
        ),
        _ARM,
        _DOT,
        _DOT.extended("aarch64-bf16", BF16, NEON_BF16, {"ASIMDBF16": "bf16"}),
    )
}
_THREAD = VectorUnit(register_bytes=8, tile_rows=1, tile_vectors=1)
GPUS = {
    name: Target(name, "nvptx64", name, (name,), _THREAD, CUDA, gpu=gpu)
    for name, gpu in {"sm_70": VOLTA, "sm_80": AMPERE}.items()
}
# Other extensions add nothing, so a processor takes the code of its level.
# AVX-VNNI, AMX and Arm's extensions are not found on every system, so their processors also get a
# module without.
# A GPU's driver compiles the PTX of any earlier one.
_PROCESSORS = {
    "x86-64-v2": "nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    "x86-64-v3": "haswell broadwell skylake znver1 znver2 znver3",
    "x86-64-v3 x86-64-v3-vnni": "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest",
    "x86-64-v4": "skylake-avx512",
    "x86-64-v4-vnni": "cascadelake icelake-client icelake-server tigerlake rocketlake",
    "x86-64-v4-bf16": "cooperlake znver4 znver5",
    "x86-64-v4-bf16 x86-64-v4-amx": "sapphirerapids emeraldrapids graniterapids diamondrapids",
    "aarch64": "arm64 cortex-a53 cortex-a57 cortex-a72",
    "aarch64 aarch64-dotprod": "cortex-a55 cortex-a76 cortex-a78 neoverse-n1 ampere1 "
    "apple-m1 apple-m2 apple-m3 apple-m4",
    "aarch64 aarch64-bf16": "neoverse-n2 neoverse-v1 neoverse-v2 grace",
    "sm_70": "sm_72 sm_75 v100 t4",
    "sm_80": "cuda sm_86 sm_87 sm_89 sm_90 sm_100 sm_120 a10 a100 l4 l40 h100 h200 b200",
}
ALIASES = {
    alias: names.split() for names, aliases in _PROCESSORS.items() for alias in aliases.split()
}


def resolve_targets(names: Sequence[str]) -> list[Target]:
    """The targets that these names stand for. "cpu" is the best that this machine runs."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise BuildError('targets is empty; ["cpu"] builds for this machine.')
    spelled = (each for name in map(str, names) for each in ALIASES.get(name, [name]))
    return list(dict.fromkeys(map(_resolved, spelled)))


def _resolved(name: str) -> Target:
    if name == EMULATED:
        return replace(_resolved(CPU).needed_for(), name=EMULATED, device=EMULATED, gpu=VOLTA)
    if name == CPU:
        return TARGETS[best_module([target.module for target in TARGETS.values()])["target"]]
    if not (target := (TARGETS | GPUS).get(name)):
        raise BuildError(
            f"There is no target {name!r}. Choose from "
            f"{', '.join([CPU, *TARGETS, CUDA, *GPUS, EMULATED])}, or name a processor: "
            f"{', '.join(alias for alias in ALIASES if alias != CUDA)}."
        )
    return target
