"""The processors that a brick can be built for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.cpu.vector_unit import (
    AMX,
    AVX2,
    AVX512,
    AVX512_BF16,
    NEON,
    NEON_BF16,
    SSE,
    VectorUnit,
)
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import CPU, CUDA, EMULATED, Module
from firebrick.runtime.system.detect import best_module


@dataclass(frozen=True)
class Target:
    name: str
    machine: str
    architecture: str  # LLVM's name
    features: tuple[str, ...]  # as `runtime.system.detect` detects them
    unit: VectorUnit
    device: str = CPU
    level: str | None = None  # the target to which this one adds instructions for bfloat16
    extensions: tuple[str, ...] = ()  # LLVM's names for those

    @property
    def without_bf16(self) -> "Target":
        """This target without its bfloat16 instructions, which more machines can run."""
        return TARGETS[self.level] if self.level else self

    def extended(self, suffix: str, unit: VectorUnit, features: Mapping[str, str]) -> "Target":
        """`features` maps the runtime's name for each further extension to LLVM's."""
        return replace(
            self,
            name=f"{self.name}-{suffix}",
            features=(*self.features, *features),
            unit=unit,
            level=self.name,
            extensions=tuple(features.values()),
        )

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
_V3 = (*_V2, "AVX", "AVX2", "FMA3", "F16C")
_V4 = Target("x86-64-v4", "x86_64", "x86-64-v4", (*_V3, "AVX512_SKX"), AVX512)
_BF16 = {"AVX512BF16": "avx512bf16"}
_ARM = Target("aarch64", "aarch64", "generic", (), NEON)
TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, SSE),
        Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, AVX2),
        _V4,
        _V4.extended("bf16", AVX512_BF16, _BF16),
        _V4.extended("amx", AMX, {**_BF16, "AMX_TILE": "amx-tile", "AMX_BF16": "amx-bf16"}),
        _ARM,
        _ARM.extended("bf16", NEON_BF16, {"ASIMDBF16": "bf16"}),
    )
}
_THREAD = VectorUnit(register_bytes=8, tile_rows=1, tile_vectors=1)
GPUS = {name: Target(name, "nvptx64", name, (name,), _THREAD, CUDA) for name in ("sm_70", "sm_80")}
# Other extensions add nothing, so a processor takes the code of its level.
# AMX and Arm's bfloat16 are found only on Linux, so their processors also get a module without.
# A GPU's driver compiles the PTX of any earlier one.
_PROCESSORS = {
    "x86-64-v2": "nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    "x86-64-v3": "haswell broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake "
    "sierraforest znver1 znver2 znver3",
    "x86-64-v4": "skylake-avx512 cascadelake icelake-client icelake-server tigerlake rocketlake",
    "x86-64-v4-bf16": "cooperlake znver4 znver5",
    "x86-64-v4-bf16 x86-64-v4-amx": "sapphirerapids emeraldrapids graniterapids diamondrapids",
    "aarch64": "arm64 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a76 cortex-a78 "
    "neoverse-n1 ampere1 apple-m1 apple-m2 apple-m3 apple-m4",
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
        return replace(_resolved(CPU).without_bf16, name=EMULATED, device=EMULATED)
    if name == CPU:
        return TARGETS[best_module([target.module for target in TARGETS.values()])["target"]]
    if not (target := (TARGETS | GPUS).get(name)):
        raise BuildError(
            f"There is no target {name!r}. Choose from "
            f"{', '.join([CPU, *TARGETS, CUDA, *GPUS, EMULATED])}, or name a processor: "
            f"{', '.join(alias for alias in ALIASES if alias != CUDA)}."
        )
    return target
