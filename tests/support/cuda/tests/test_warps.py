"""Control flow, calls, address spaces, and the instructions that lanes run together."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.cuda.tests.host import HEADER, entry

LANE = np.arange(32, dtype=np.uint32)
VALUES = (LANE * 7919 % 13).astype(np.uint32)
FULL = 2**32 - 1


def bits(chosen):
    return sum(1 << int(lane) for lane in LANE[chosen])


def shuffle(mode, step, control):
    return f"shfl.sync.{mode}.b32 %r1|%p0, %r0, {step}, {control}, -1; @!%p0 add.u32 %r1, %r1, 100;"


def moved(source, valid):
    return np.where(valid, VALUES[source % 32], VALUES + 100)


# Each finds the lane's value in %r0, and leaves its result in %r1. The controls of shuffles are
# those that CUDA's __shfl_*_sync give for a width of 32 or 8.
CASES = {
    "butterfly": (shuffle("bfly", 5, 31), VALUES[LANE ^ 5]),
    "down": (shuffle("down", 3, 31), moved(LANE + 3, LANE < 29)),
    "up": (shuffle("up", 3, 0), moved(LANE - 3, LANE >= 3)),
    "down by eights": (shuffle("down", 3, 0x181F), moved(LANE + 3, LANE % 8 < 5)),
    "up by eights": (shuffle("up", 3, 0x1800), moved(LANE - 3, LANE % 8 >= 3)),
    "index by eights": (shuffle("idx", 10, 0x181F), VALUES[LANE // 8 * 8 + 2]),
    "ballot": ("setp.gt.u32 %p0, %r0, 6; vote.sync.ballot.b32 %r1, %p0, -1;", bits(VALUES > 6)),
    "any but not all": (
        """setp.eq.u32 %p0, %t, 9; vote.sync.any.pred %p1, %p0, -1;
        vote.sync.all.pred %p2, !%p0, -1;
        selp.u32 %r1, 1, 0, %p1; @%p2 mov.u32 %r1, 2;""",
        1,
    ),
    "match": ("match.any.sync.b32 %r1, %r0, -1;", [bits(x == VALUES) for x in VALUES]),
    "redux in halves": (
        "setp.lt.u32 %p0, %t, 16; selp.b32 %r2, 0xffff, 0xffff0000, %p0;"
        "redux.sync.add.u32 %r1, %r0, %r2;",
        VALUES.reshape(2, 16).sum(1).repeat(16),
    ),
    # The loop's body lies after its exit, as LLVM often has it.
    "lanes meet after a loop of their own length": (
        """mov.u32 %r2, 0;
        head: setp.ne.u32 %p0, %r0, 0; @%p0 bra body;
        shfl.sync.bfly.b32 %r1, %r2, 1, 31, -1; bra done;
        body: add.u32 %r2, %r2, %r0; sub.u32 %r0, %r0, 1; bra head;
        done:""",
        (VALUES * (VALUES + 1) // 2)[LANE ^ 1],
    ),
    "a guard keeps what the last turn left": (
        """mov.u32 %r2, 0;
        again: setp.eq.u32 %p0, %r2, 0; @%p0 mov.u32 %r3, %r0;
        add.u32 %r1, %r3, 1; add.u32 %r4, %r1, 50; add.u32 %r2, %r2, %r4;
        setp.lt.u32 %p1, %r2, 200; @%p1 bra again;""",
        VALUES + 1,
    ),
    "a jump table": (
        """rem.u32 %r2, %r0, 3; targets: .branchtargets first, second, first;
        brx.idx %r2, targets;
        second: add.u32 %r0, %r0, 20;
        first: prefetch.global.L2 [%y0+4096]; shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;""",
        (VALUES + 20 * (VALUES % 3 == 1))[LANE ^ 1],
    ),
    "generic addresses": (
        """.local .align 4 .b8 frame[8]; mov.u64 %d0, frame; cvta.local.u64 %d0, %d0;
        cvt.u64.u32 %d1, %s; cvta.shared.u64 %d1, %d1; setp.lt.u32 %p0, %t, 9;
        selp.b64 %d2, %d0, %d1, %p0; st.u32 [%d2], %r0;
        @%p0 ld.local.u32 %r1, [frame]; @!%p0 ld.shared.u32 %r1, [%s];""",
        VALUES,
    ),
    "signed bytes": (
        "sub.u32 %r0, %r0, 5; st.shared.u8 [%s+1], %r0; ld.shared.s8 %r1, [%s+1];",
        VALUES - 5,
    ),
    "atomics": (
        """st.shared.u32 [%s], 0; bar.sync 0; red.shared.add.u32 [tile], %r0;
        atom.shared.max.u32 %r2, [tile+4], %r0; bar.sync 0;
        ld.shared.v2.u32 {%r2, %r3}, [tile]; mad.lo.u32 %r1, %r2, 100, %r3;""",
        VALUES.sum() * 100 + VALUES.max(),
    ),
    "a call that reads a table": (
        """{ .param .b32 given; .param .b32 taken; st.param.b32 [given], %r0;
        call.uni (taken), looked_up, (given); ld.param.b32 %r1, [taken]; }""",
        np.where(VALUES < 3, 11 * (VALUES + 1), 0),
    ),
    "cp.async fills the rest with zeros": (
        """rem.u32 %r2, %t, 5; cp.async.ca.shared.global [%s], [%y2], 4, %r2; cp.async.wait_all;
        ld.shared.u32 %r1, [%s];""",
        [(1 << 8 * int(lane % 5)) - 1 for lane in LANE],
    ),
}
CALLEE = """.global .align 4 .b8 table[12] = {11, 0, 0, 0, 22, 0, 0, 0, 33};
.func (.param .b32 result) looked_up(.param .b32 index) {
    .reg .b32 %r<2>; .reg .b64 %d<2>; .reg .pred %p;
    ld.param.b32 %r0, [index]; st.param.b32 [result], 0; setp.gt.u32 %p, %r0, 2; @%p ret;
    mov.u64 %d0, table; mad.wide.u32 %d1, %r0, 4, %d0; ld.global.nc.u32 %r1, [%d1];
    st.param.b32 [result], %r1; ret;
}
"""
MODULE = (
    HEADER
    + CALLEE
    + "".join(
        entry(f"ld.global.u32 %r0, [%y0]; {body} st.global.u32 [%y1], %r1;", f"case{i}")
        for i, (body, _) in enumerate(CASES.values())
    )
)


@pytest.mark.parametrize("name", CASES)
def test_a_warp_computes_what_the_manual_says(host, name):
    function = host.function(MODULE, f"case{list(CASES).index(name)}")
    _, actual, _ = host.run(function, VALUES, np.zeros_like(VALUES), np.full_like(VALUES, FULL))
    np.testing.assert_array_equal(actual, CASES[name][1])


def test_nvidias_assembler_takes_every_case(assemble):
    assert assemble(MODULE)


@pytest.mark.parametrize(
    ("depth", "factor", "total"),
    [
        (16, "f16", "f32"),
        (16, "bf16", "f32"),
        (16, "f16", "f16"),
        (8, "f16", "f32"),
        (8, "bf16", "f32"),
        (8, "tf32", "f32"),
    ],
)
def test_mma_has_the_manuals_fragments(host, depth, factor, total):
    dtypes = {"f16": np.float16, "bf16": bfloat16, "tf32": np.float32, "f32": np.float32}
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-4, 5, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    group, place, i = LANE[:, None] // 4, LANE[:, None] % 4, np.arange(8)
    if factor == "tf32":
        in_a, in_b = (group + i % 2 * 8, place + i // 2 * 4), place + i * 4
    else:
        in_a = group + i // 2 % 2 * 8, 2 * place + i % 2 + i // 4 * 8
        in_b = 2 * place + i % 2 + i // 2 * 8
    in_c = group + i[:4] // 2 * 8, 2 * place + i[:4] % 2
    fragments = [
        a[in_a[0][:, : depth // 2], in_a[1][:, : depth // 2]].astype(dtypes[factor]),
        b[in_b[:, : depth // 4], group].astype(dtypes[factor]),
        c[in_c].astype(dtypes[total]),
    ]
    body, lists = "", []
    for n, fragment in enumerate(fragments):
        size = fragment[0].nbytes
        lists.append("{" + ", ".join(f"%r{4 * n + r}" for r in range(size // 4)) + "}")
        vector = f".v{size // 4}" * (size > 4)
        body += f"mad.wide.u32 %d0, %t, {size}, %x{n}; ld.global{vector}.b32 {lists[n]}, [%d0];"
    body += f"""mma.sync.aligned.m16n8k{depth}.row.col.{total}.{factor}.{factor}.{total}
        {lists[2]}, {", ".join(lists)}; st.global{vector}.b32 [%d0], {lists[2]};"""
    *_, actual = host.run(host.kernel(body), *fragments)
    np.testing.assert_array_equal(actual, (a @ b + c)[in_c])


def test_threads_and_blocks_are_numbered_in_three_dimensions(host):
    axes = [f"{kind}id.{axis}" for kind in ("cta", "t") for axis in "zyx"]
    body = "mov.u32 %r0, 0; mov.u32 %r3, 0;"
    for axis in axes:
        body += f"""mov.u32 %r1, %{axis}; mov.u32 %r2, %n{axis};
            mad.lo.u32 %r0, %r0, %r2, %r1; mad.lo.u32 %r3, %r3, 10, %r1;"""
    body += "mad.wide.u32 %d0, %r0, 4, %x0; st.global.u32 [%d0], %r3;"
    shape = (2, 3, 2, 2, 5, 7)
    sizes = {"grid": shape[2::-1], "block": shape[:2:-1]}
    (actual,) = host.run(host.kernel(body), np.zeros(shape, np.uint32), **sizes)
    expected = np.tensordot(10 ** np.arange(5, -1, -1), np.indices(shape), 1)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.standin
@pytest.mark.parametrize(("pending", "landed"), [(2, 0), (1, 1), (0, 2)])
def test_an_asynchronous_copy_lands_only_when_its_group_is_waited_for(host, pending, landed):
    copies = "".join(
        f"st.shared.u32 [%s+{128 * i}], 7; cp.async.ca.shared.global [%s+{128 * i}], [%y0], 4;"
        + "cp.async.commit_group;" * (i < 2)
        for i in range(3)
    )
    reads = "".join(
        f"ld.shared.u32 %r0, [%s+{128 * i}]; st.global.u32 [%y1+{128 * i}], %r0;" for i in range(3)
    )
    function = host.kernel(f"{copies} cp.async.wait_group {pending}; {reads}")
    _, actual = host.run(function, VALUES, np.zeros((3, 32), np.uint32))
    assert (actual[:landed] == VALUES).all() and (actual[landed:] == FULL).all()


@pytest.mark.standin
def test_fresh_memory_holds_nans(host):
    body = "ld.shared.u32 %r0, [%s]; mad.wide.u32 %d0, %b, 128, %y0; st.global.u32 [%d0], %r0;"
    function = host.kernel(body + "st.shared.u32 [%s], 0;")
    (shared,) = host.run(function, np.zeros(64, np.float32), grid=2)
    assert np.isnan(shared).all()
    assert np.isnan(host.download(host.allocate(128), dtype=np.float32)).all()
