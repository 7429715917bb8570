"""Each instruction on one thread's values, against Python's integers and numpy's floats."""

import itertools
import math
import re
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.cuda.tests.host import HEADER, entry

DTYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64} | {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}").type
    for kind in "sub"
    for bits in (16, 32, 64)
}
REALS = [
    0.0,
    -0.0,
    1,
    -1.5,
    2.5,
    0.1,
    -1 / 3,
    1 + 2**-8,
    1 + 2**-11,
    65520,
    1e-7,
    1e-40,
    3e9,
    -1e30,
]


def samples(name):
    dtype = DTYPES[name]
    if name[0] in "sub" and name != "bf16":
        top = 1 << 8 * dtype().nbytes - 1
        values = [0, 1, 5, 17, 32, 70, top - 1, top, -1, -7, 0x8765_4321_9ABC_DEF1]
        return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)
    return np.array([*REALS, math.inf, -math.inf, math.nan]).astype(dtype)


def quotient(a, b):
    return int(Fraction(a, b)) if b else None


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1) if bits else 0


def to_integer(rounding, low, high, nan=0):
    return lambda a: nan if a != a else rounding(min(max(float(a), low), high))


def directed(exact, upwards):
    """The float32 next to an exact result, in one direction."""
    near = np.float32(float(exact))
    if not exact or not np.isfinite(near):
        return None
    if Fraction(float(near)) == exact or (Fraction(float(near)) > exact) == upwards:
        return near
    return np.nextafter(near, np.float32(math.inf if upwards else -math.inf))


def exactly(function):
    return lambda *values: (
        function(*(Fraction(float(x)) for x in values)) if np.isfinite(values).all() else None
    )


def flushed(a):
    return a * 0 if abs(a) < 2**-126 else a


def permuted(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selectors >> 4 * i & 15 for i in range(4)]
    chosen = [source[n] if n < 8 else 255 * (source[n - 8] >> 7) for n in picks]
    return int.from_bytes(bytes(chosen), "little")


def dot(a, b, c):
    return c + sum((a >> n & 255) * signed(b >> n, 8) for n in (0, 8, 16, 24))


def predicate(test):
    return f"{test} %p0, a, b; selp.u32 d, 1, 0, %p0"


# A statement, the types of d, a, b and c, and what d must be. None means that it is undefined.
CASES = [
    ("add.s16", "s16 s16 s16", lambda a, b: a + b),
    ("sub.s64", "s64 s64 s64", lambda a, b: a - b),
    ("mad.lo.s32", "s32 s32 s32 s32", lambda a, b, c: a * b + c),
    ("mul.hi.s32", "s32 s32 s32", lambda a, b: a * b >> 32),
    ("mul.hi.u64", "u64 u64 u64", lambda a, b: a * b >> 64),
    ("mul.hi.s16", "s16 s16 s16", lambda a, b: a * b >> 16),
    ("mul.wide.u16", "u32 u16 u16", lambda a, b: a * b),
    ("mad.wide.s32", "s64 s32 s32 s64", lambda a, b, c: a * b + c),
    *((f"div.{t}", f"{t} {t} {t}", quotient) for t in ("s16", "s32", "u32", "s64", "u64")),
    ("rem.s32", "s32 s32 s32", lambda a, b: a - b * quotient(a, b) if b else None),
    ("rem.u64", "u64 u64 u64", lambda a, b: a % b if b else None),
    ("abs.s16", "s16 s16", abs),
    ("min.s64", "s64 s64 s64", min),
    ("max.u16", "u16 u16 u16", max),
    ("shl.b64", "b64 b64 u32", lambda a, n: a << min(n, 64)),
    ("shl.b16", "b16 b16 u32", lambda a, n: a << min(n, 64)),
    ("shr.s16", "s16 s16 u32", lambda a, n: a >> n),
    ("shr.u32", "u32 u32 u32", lambda a, n: a >> n),
    ("shf.l.wrap.b32", "b32 b32 b32 u32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.clamp.b32", "b32 b32 b32 u32", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("bfe.u32", "u32 u32 u32 u32", lambda a, at, n: (a >> at % 256) % (1 << n % 256)),
    ("bfe.s32", "s32 s32 u32 u32", lambda a, at, n: signed(a >> at % 256, n % 256)),
    ("bfi.b32 d, a, b, 8, 4", "b32 b32 b32", lambda a, b: b & ~0xF00 | a << 8 & 0xF00),
    ("bmsk.clamp.b32", "b32 u32 u32", lambda at, n: (1 << min(n, 32)) - 1 << min(at, 32)),
    ("szext.clamp.s32", "s32 s32 u32", lambda a, n: signed(a, min(n, 32))),
    ("bmsk.wrap.b32", "b32 u32 u32", lambda at, n: (1 << n % 32) - 1 << at % 32),
    ("sad.s32", "s32 s32 s32 s32", lambda a, b, c: c + abs(a - b)),
    ("bfind.u64", "u32 u64", lambda a: a.bit_length() - 1),
    ("clz.b64", "u32 b64", lambda a: 64 - a.bit_length()),
    ("popc.b32", "u32 b32", int.bit_count),
    ("brev.b32", "b32 b32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("prmt.b32", "b32 b32 b32 b32", permuted),
    # The manual's own example of a table.
    ("lop3.b32 d, a, b, c, 0x1A", "b32 b32 b32 b32", lambda a, b, c: (a & b | c) ^ a),
    ("dp4a.u32.s32", "s32 u32 s32 s32", dot),
    ("add.cc.u64 d, a, b; addc.u64 d, c, 0", "u64 u64 u64 u64", lambda a, b, c: c + (a + b >> 64)),
    ("sub.cc.u32 d, a, b; subc.u32 d, c, 0", "u32 u32 u32 u32", lambda a, b, c: c - (a < b)),
    (
        "mad.lo.cc.u32 d, a, b, c; madc.hi.u32 d, a, b, 0",
        "u32 u32 u32 u32",
        lambda a, b, c: a * b + c >> 32,
    ),
    ("mov.b64 {%r0, %r1}, a; mov.b64 d, {%r1, %r0}", "b64 b64", lambda a: a << 32 | a >> 32),
    ("{ .reg .b16 t; mov.b32 {t, d}, a; }", "b16 b32", lambda a: a >> 16),
    ("cvt.s64.s32", "s64 s64", lambda a: signed(a, 32)),
    ("cvt.u64.s16", "u64 s16", lambda a: a),
    ("cvt.s32.s8", "s32 s32", lambda a: signed(a, 8)),
    ("cvt.u32.u16", "u32 u16", lambda a: a),
    ("cvt.u16.u64", "u16 u64", lambda a: a),
    ("cvt.rn.f32.s16", "f32 s16", float),
    ("cvt.rn.f32.u64", "f32 u64", lambda a: np.uint64(a).astype(np.float32)),
    ("cvt.rn.f64.s64", "f64 s64", float),
    ("cvt.rn.f16.s32", "f16 s32", float),
    ("cvt.rp.f32.s32", "f32 s32", lambda a: directed(a, True)),
    ("cvt.rzi.s32.f32", "s32 f32", to_integer(int, -(2**31), 2**31 - 1)),
    ("cvt.rni.u16.f32", "u16 f32", to_integer(round, 0, 2**16 - 1)),
    ("cvt.rmi.s64.f64", "s64 f64", to_integer(math.floor, -(2**63), 2**63 - 1, nan=2**63)),
    ("cvt.rni.f32.f32", "f32 f32", np.rint),
    ("cvt.rpi.f32.f32", "f32 f32", np.ceil),
    ("cvt.rzi.f64.f64", "f64 f64", np.trunc),
    ("cvt.sat.f32.f32", "f32 f32", lambda a: min(a, 1) if a > 0 else 0 if a else None),
    *((f"cvt.rn.{t}.f32", f"{t} f32", lambda a: a) for t in ("f16", "bf16")),
    *((f"cvt.f32.{t}", f"f32 {t}", lambda a: a) for t in ("f16", "bf16")),
    ("cvt.rn.f16.f64", "f16 f64", lambda a: a),
    ("cvt.rm.f32.f64", "f32 f64", exactly(lambda a: directed(a, False))),
    ("cvt.rn.bf16x2.f32 %r0, a, b; mov.b32 {d, _}, %r0", "bf16 f32 f32", lambda a, b: b),
    (
        "cvt.rna.tf32.f32 %r0, a; mov.b32 d, %r0",
        "f32 f32",
        lambda a: 1 + 2**-10 if a == 1 + 2**-11 else np.float16(a) if 0.01 < abs(a) < 9 else None,
    ),
    *((f"add.rn.{t}", f"{t} {t} {t}", np.add) for t in ("f16", "f32", "f64")),
    ("mul.rn.f16", "f16 f16 f16", np.multiply),
    ("mul.ftz.f32", "f32 f32 f32", lambda a, b: flushed(flushed(a) * flushed(b))),
    ("div.rn.f32", "f32 f32 f32", np.divide),
    ("sqrt.rn.f64", "f64 f64", np.sqrt),
    ("fma.rn.f64", "f64 f64 f64 f64", exactly(lambda a, b, c: float(a * b + c) or None)),
    ("fma.rm.f32", "f32 f32 f32 f32", exactly(lambda a, b, c: directed(a * b + c, False))),
    ("fma.rn.f16", "f16 f16 f16 f16", lambda a, b, c: float(a) * float(b) + float(c)),
    (
        "mov.b32 %r0, {a, b}; mov.b32 %r1, {b, b}; sub.f16x2 %r0, %r1, %r0; mov.b32 {d, _}, %r0",
        "f16 f16 f16",
        lambda a, b: b - a,
    ),
    ("fma.rn.relu.f16 d, a, b, b", "f16 f16 f16", exactly(lambda a, b: max(a * b + b, 0) or None)),
    ("min.f32", "f32 f32 f32", lambda a, b: np.fmin(a, b) if a or b else -(-a - b)),
    ("max.NaN.f32", "f32 f32 f32", lambda a, b: np.maximum(a, b) if a or b else a + b),
    ("copysign.f32", "f32 f32 f32", lambda a, b: np.copysign(b, a)),
    ("ex2.approx.f32", "f32 f32", np.exp2),
    ("lg2.approx.f32", "f32 f32", np.log2),
    ("rsqrt.approx.ftz.f32", "f32 f32", lambda a: 1 / np.sqrt(flushed(a))),
    (predicate("setp.lt.s16"), "u32 s16 s16", lambda a, b: a < b),
    (predicate("setp.hs.u64"), "u32 u64 u64", lambda a, b: a >= b),
    (predicate("setp.ne.f32"), "u32 f32 f32", lambda a, b: a < b or a > b),
    (predicate("setp.neu.f64"), "u32 f64 f64", lambda a, b: a != b),
    (predicate("setp.gtu.f16"), "u32 f16 f16", lambda a, b: not a <= b),
    (predicate("setp.nan.f32"), "u32 f32 f32", lambda a, b: a != a or b != b),
    (
        "setp.eq.s32 %p1, c, 1; setp.gt.or.u32 %p0, a, b, !%p1; selp.u32 d, 1, 0, %p0",
        "u32 u32 u32 s32",
        lambda a, b, c: a > b or c != 1,
    ),
    ("set.le.u32.f32", "u32 f32 f32", lambda a, b: -int(a <= b)),
]


def kernel_of(statement, types):
    """Each block's one thread loads its inputs, runs the statement and stores d."""
    registers = dict(zip("dabc", types.split(), strict=False))
    if " " not in statement:
        statement += " " + ", ".join(registers)
    lines = []
    for i, (register, name) in enumerate(registers.items()):
        bits = int(re.sub(r"\D", "", name))
        lines.append(f".reg .b{bits} {register}; mad.wide.u32 %d{i}, %b, {bits // 8}, %x{i};")
        if i:
            lines.append(f"ld.global.b{bits} {register}, [%d{i}];")
        else:
            store = f"st.global.b{bits} [%d0], d;"
    return "\n".join([*lines, statement + ";" * (statement[0] != "{"), store])


@pytest.mark.parametrize(("statement", "types", "reference"), CASES, ids=[x[0] for x in CASES])
def test_an_instruction_computes_what_the_manual_says(host, statement, types, reference):
    result, *inputs = types.split()
    dtype = DTYPES[result]
    with np.errstate(all="ignore"):
        rows = list(itertools.product(*map(samples, inputs)))[:: 5 if len(inputs) == 3 else 1]
        answers = [
            reference(*(int(x) if isinstance(x, np.integer) else x for x in r)) for r in rows
        ]
        rows = [row for row, answer in zip(rows, answers, strict=True) if answer is not None]
        answers = [answer for answer in answers if answer is not None]
        if issubclass(dtype, np.integer):
            expected = np.array([int(x) % 2**64 for x in answers], np.uint64).astype(dtype)
        else:
            expected = np.array(answers, np.float64).astype(dtype)
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    function = host.kernel(kernel_of(statement, types))
    actual, *_ = host.run(function, np.zeros_like(expected), *columns, grid=len(rows), block=1)
    if "approx" in statement:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-38)
    else:
        # Text tells zeros apart by their signs, and makes all NaNs equal.
        wrong = [x for x in zip(rows, actual, expected, strict=True) if str(x[1]) != str(x[2])]
        assert not wrong


def test_every_f16_and_every_tie_between_two_converts_as_in_numpy(host):
    index = "mad.lo.u32 %r0, %b, 256, %t; mad.wide.u32 %d0, %r0, 4, %x0; .reg .b16 half;"
    body = "ld.global.f32 %r1, [%d0]; cvt.rn.f16.f32 half, %r1; cvt.f32.f16 %r1, half;"
    function = host.kernel(index + body + "st.global.f32 [%d0], %r1;")
    with np.errstate(all="ignore"):
        halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        ties = (halves + np.roll(halves, 1)) / 2
        values = np.stack([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        expected = values.astype(np.float16).astype(np.float32)
    (actual,) = host.run(function, values, grid=values.size // 256, block=256)
    np.testing.assert_array_equal(actual, expected)


def test_nvidias_assembler_takes_every_case(assemble):
    kernels = (entry(kernel_of(*case[:2]), f"case{i}") for i, case in enumerate(CASES))
    assert assemble(HEADER + "".join(kernels))
