"""The runtime's own kernels, which every brick can use.

As a launch, a copy can be part of the graph that commits a step.
"""

from firebrick.runtime.devices.gpu.calls import COPY, MULTIPLY
from firebrick.runtime.format.launches import Command, Kernel, Launch, LaunchModule

_THREADS = 256


def _over_vectors(name: str, change: str) -> str:
    """A thread for each 16 bytes, which it loads as %f1 to %f4, changes and stores."""
    return f"""
.visible .entry {name}(
    .param .u64 target, .param .u64 source, .param .u32 length, .param .u32 number
)
{{
    .reg .pred %p<2>;
    .reg .b32 %r<6>;
    .reg .f32 %f<6>;
    .reg .b64 %rd<6>;
    ld.param.u32 %r1, [length];
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.s32 %r4, %r2, {_THREADS}, %r3;
    setp.ge.u32 %p1, %r4, %r1;
    @%p1 bra $L__{name}_done;
    ld.param.u64 %rd1, [target];
    ld.param.u64 %rd2, [source];
    ld.param.u32 %r5, [number];
    mov.b32 %f5, %r5;
    mul.wide.u32 %rd3, %r4, 16;
    add.s64 %rd4, %rd1, %rd3;
    add.s64 %rd5, %rd2, %rd3;
    ld.global.v4.f32 {{%f1, %f2, %f3, %f4}}, [%rd5];
    {change}
    st.global.v4.f32 [%rd4], {{%f1, %f2, %f3, %f4}};
$L__{name}_done:
    ret;
}}
"""


def _function(kernel: int) -> list[Command]:
    launch = Launch(kernel=kernel, groups=0, buffers=[(0, 0), (1, 0)], operands=[], block=_THREADS)
    return [{"launches": [launch]}]


_CHANGES = {
    "copy_bytes": "",
    "multiply": " ".join(f"mul.rn.f32 %f{n}, %f{n}, %f5;" for n in "1234"),
}
_PTX = ".version 7.6\n.target sm_70\n.address_size 64\n" + "".join(
    _over_vectors(name, change) for name, change in _CHANGES.items()
)
OWN_KERNELS = LaunchModule(
    {
        "kernels": [Kernel(image=0, name=name, threads=_THREADS, shared=0) for name in _CHANGES],
        "functions": {COPY: _function(0), MULTIPLY: _function(1)},
    },
    [_PTX.encode()],
)
