"""The runtime's own kernel. As a launch, a copy can be part of the graph that commits a step."""

from firebrick.runtime.devices.gpu.calls import COPY
from firebrick.runtime.format.launches import Launch, LaunchModule

_THREADS = 256
_PTX = f"""
.version 7.6
.target sm_70
.address_size 64

.visible .entry copy_vectors(
    .param .u64 target, .param .u64 source, .param .u32 length, .param .u32 position
)
{{
    .reg .pred %p<2>;
    .reg .b32 %r<9>;
    .reg .b64 %rd<6>;
    ld.param.u32 %r1, [length];
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.s32 %r4, %r2, {_THREADS}, %r3;
    setp.ge.u32 %p1, %r4, %r1;
    @%p1 bra $L__done;
    ld.param.u64 %rd1, [target];
    ld.param.u64 %rd2, [source];
    mul.wide.u32 %rd3, %r4, 16;
    add.s64 %rd4, %rd1, %rd3;
    add.s64 %rd5, %rd2, %rd3;
    ld.global.v4.b32 {{%r5, %r6, %r7, %r8}}, [%rd5];
    st.global.v4.b32 [%rd4], {{%r5, %r6, %r7, %r8}};
$L__done:
    ret;
}}
"""

_LAUNCH = Launch(kernel=0, groups=0, buffers=[(0, 0), (1, 0)], operands=[], block=_THREADS)
BYTE_KERNELS = LaunchModule(
    {
        "kernels": [{"image": 0, "name": "copy_vectors", "threads": _THREADS, "shared": 0}],
        "functions": {COPY: [{"launches": [_LAUNCH]}]},
    },
    [_PTX.encode()],
)
