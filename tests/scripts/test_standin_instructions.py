"""The meaning of PTX on the stand-in for CUDA, against Python's integers, NumPy, and code that IREE generates."""

import itertools
import math
import sys
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from cuda_calls import module, process
from standins import building

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="builds ELF libraries"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("si", "uu", "bu") for bits in (16, 32, 64)
}


@pytest.fixture(scope="module")
def run():
    """Gives the arrays afterwards."""
    with process() as launch:

        def run(*arguments, **options):
            outcome = launch(*arguments, **options)
            assert (outcome.status, outcome.rules) == (0, "")
            return outcome.arrays

        yield run


@pytest.fixture(scope="module")
def apply(run):
    """An instruction, on each element of its operands."""

    def apply(opcode, dtype, *operands):
        arrays = [np.zeros(len(operands[0]), dtype), *operands]
        names = [f"%{ {2: 'h', 4: 'r', 8: 'd'}[x.itemsize] }{at + 2}" for at, x in enumerate(arrays)]
        body = [f"setp.ge.u32 %p0, %i, {len(arrays[0])}; @%p0 ret;"]
        for at, x in enumerate(arrays):
            body += [
                f"mad.wide.u32 %at{at}, %i, {x.itemsize}, %at{at}; ld.global.b{8 * x.itemsize} {names[at]}, [%at{at}];"
            ]
        body += [f"{opcode} {', '.join(names)}; st.global.b{8 * arrays[0].itemsize} [%at0], {names[0]};"]
        return run(module("\n".join(body), len(arrays)), *arrays, blocks=len(arrays[0]) // 100 + 1, threads=100)[0]

    return apply


def wrapped(numbers, dtype):
    return np.array([int(x) % 2**64 for x in numbers], np.uint64).astype(dtype)


def integers(dtype):
    most, random = np.iinfo(dtype).max, np.random.default_rng(0).integers(2**63, size=4)
    return wrapped([0, 1, 2, 7, 15, 16, 31, 32, 33, 63, 64, 257, -1, -2, -7, most, most + 1, *random], dtype)


def floats(dtype):
    facts = ml_dtypes.finfo(dtype)
    edges = [0, 1, 0.5, 1.5, 2.5, 3, 0.1, 1 + float(facts.eps), facts.max, facts.tiny, facts.smallest_subnormal, np.inf]
    return np.array([np.nan, *map(float, edges), *(-float(x) for x in edges)]).astype(dtype)


def combinations(*axes):
    return [each.ravel() for each in np.meshgrid(*axes)]


def assert_same(found, expected):
    """With the signs of zeros."""
    found, expected = found.astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else -1


def field(a, start, length):
    """Python's integers already repeat their sign."""
    start, length = start & 255, length & 255
    return a >> start & (1 << length) - 1


def signed_field(a, start, length):
    value, length = field(a, start, length), length & 255
    return value - (value >> length - 1 << length) if length else 0


def permuted(a, b, c):
    source = (b << 32 | a).to_bytes(8, "little")
    choices = [c >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes(bytes(source[x] if x < 8 else 255 * (source[x - 8] > 127) for x in choices), "little")


def dot(a, b, c):
    return c + int(np.array([a], "u4").view("u1").astype(int) @ np.array([b], "i4").view("i1"))


# The types of the result and the operands, and the meaning.
ON_INTEGERS = {
    "add.s16": ("s16 s16 s16", lambda a, b: a + b),
    "sub.s64": ("s64 s64 s64", lambda a, b: a - b),
    "mul.lo.s16": ("s16 s16 s16", lambda a, b: a * b),
    "mul.hi.s32": ("s32 s32 s32", lambda a, b: a * b >> 32),
    "mul.hi.u64": ("u64 u64 u64", lambda a, b: a * b >> 64),
    "mul.hi.s64": ("s64 s64 s64", lambda a, b: a * b >> 64),
    "mul.wide.u16": ("u32 u16 u16", lambda a, b: a * b),
    "mad.wide.s32": ("s64 s32 s32 s64", lambda a, b, c: a * b + c),
    "div.s32": ("s32 s32 s32", quotient),
    "div.u64": ("u64 u64 u64", quotient),
    "rem.s64": ("s64 s64 s64", lambda a, b: a - b * quotient(a, b) if b else -1),
    "abs.s32": ("s32 s32", abs),
    "min.u32": ("u32 u32 u32", min),
    "max.s16": ("s16 s16 s16", max),
    "shl.b32": ("u32 u32 u32", lambda a, b: a << min(b, 99)),
    "shl.b64": ("u64 u64 u32", lambda a, b: a << min(b, 99)),
    "shr.u16": ("u16 u16 u32", lambda a, b: a >> b),
    "shr.s32": ("s32 s32 u32", lambda a, b: a >> b),
    "shf.l.wrap.b32": ("u32 u32 u32 u32", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    "shf.r.clamp.b32": ("u32 u32 u32 u32", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    "popc.b64": ("u32 u64", int.bit_count),
    "clz.b32": ("u32 u32", lambda a: 32 - a.bit_length()),
    "bfind.s32": ("u32 s32", lambda a: max(a, ~a).bit_length() - 1),
    "brev.b32": ("u32 u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    "bfe.u64": ("u64 u64 u32 u32", field),
    "bfe.s32": ("s32 s32 u32 u32", signed_field),
    "prmt.b32": ("u32 u32 u32 u32", permuted),
    "dp4a.u32.s32": ("s32 u32 s32 s32", dot),
    "cvt.s64.s16": ("s64 s16", int),
    "cvt.u64.s32": ("u64 s32", int),
    "cvt.s32.s8": ("s32 u32", lambda a: (a + 128) % 256 - 128),
    "cvt.sat.u16.s64": ("u16 s64", lambda a: min(max(a, 0), 65535)),
    "set.lt.u32.s64": ("u32 s64 s64", lambda a, b: -(a < b)),
    "set.hs.u32.u16": ("u32 u16 u16", lambda a, b: -(a >= b)),
}


@pytest.mark.parametrize("opcode", ON_INTEGERS)
def test_integers(apply, opcode):
    types, meaning = ON_INTEGERS[opcode]
    result, *sources = (INTEGERS[name] for name in types.split())
    operands = combinations(*map(integers, sources))
    expected = wrapped(map(meaning, *(x.tolist() for x in operands)), result)
    np.testing.assert_array_equal(apply(opcode, result, *operands), expected)


def test_a_carry(run):
    body = """mad.wide.u32 %d0, %t, 16, %at0; ld.global.v4.b32 {%r2, %r3, %r4, %r5}, [%d0];
        add.cc.u32 %r6, %r2, %r4; addc.u32 %r7, %r3, %r5; sub.cc.u32 %r8, %r2, %r4; subc.u32 %r9, %r3, %r5;
        st.global.v4.b32 [%d0], {%r6, %r7, %r8, %r9};"""
    a, b = combinations(integers("u8"), integers("u8"))
    (found,) = run(module(body), np.stack([a, b], 1), threads=len(a))
    np.testing.assert_array_equal(found, np.stack([a + b, a - b], 1))


def least(a, b):
    return np.where((a == 0) & (b == 0), np.where(np.signbit(a), a, b), np.fmin(a, b))


ON_FLOATS = {
    "add.rn": np.add,
    "mul.rn": np.multiply,
    "min": least,
    "max": lambda a, b: -least(-a, -b),
    "max.NaN": lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, -least(-a, -b)),
    "div.rn": np.divide,
    "copysign": lambda a, b: np.copysign(b, a),
}


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        *itertools.product(list(ON_FLOATS)[:5], ["f16", "bf16", "f32"]),
        *itertools.product(["div.rn", "copysign", "min"], ["f64"]),
    ],
)
def test_floats(apply, operation, name):
    a, b = combinations(floats(FLOATS[name]), floats(FLOATS[name]))
    assert_same(apply(f"{operation}.{name}", a.dtype, a, b), expected := ON_FLOATS[operation](a, b))
    if a.itemsize == 2:
        pairs = (x[:-1].view("u4") for x in (a, b))
        assert_same(apply(f"{operation}.{name}x2", "u4", *pairs).view(a.dtype), expected[:-1])


@pytest.mark.parametrize("relation", ["eq", "ne", "lt", "ge", "equ", "neu", "leu", "num", "nan"])
def test_comparisons_with_nan(apply, relation):
    a, b = combinations(floats(np.float32), floats(np.float32))
    unordered = np.isnan(a) | np.isnan(b)
    ordered = {"eq": a == b, "ne": (a != b) & ~unordered, "lt": a < b, "le": a <= b, "ge": a >= b}
    expected = (
        ordered | {f"{name}u": x | unordered for name, x in ordered.items()} | {"num": ~unordered, "nan": unordered}
    )
    np.testing.assert_array_equal(apply(f"set.{relation}.f32.f32", "f4", a, b), expected[relation])


def test_flushing_and_saturating(apply):
    a, b = np.array([1e-40, -1e-40, 1e-30, 3, -3, np.nan], "f4"), np.array([1e30, 1e30, 1e-10, 1, 1, 1], "f4")
    assert_same(apply("mul.ftz.f32", "f4", a, b), [0, -0.0, 0, 3, -3, np.nan])
    assert_same(apply("cvt.sat.f32.f32", "f4", a), [a[0], 0, a[2], 1, 0, 0])
    assert_same(apply("div.approx.f32", "f4", a[3:4], np.array([2.0**127], "f4")), [0])


def rounded(exact, dtype, mode):
    """Of the floats around a fraction, the one that a mode picks. To the nearest, a tie goes to the even one."""
    near = np.array(float(exact)).astype(dtype)
    around = [np.nextafter(near, np.array(side).astype(dtype)) for side in (-np.inf, np.inf)] + [near[()]]
    value = {x: Fraction(float(x)) if np.isfinite(x) else float(x) for x in around}
    below = max((x for x in around if value[x] <= exact), key=value.get)
    above = min((x for x in around if value[x] >= exact), key=value.get)
    if mode != "rn":
        return below if mode == "rm" or (mode == "rz" and exact > 0) else above
    return min(below, above, key=lambda x: (abs(value[x] - exact), int(x.view(f"u{x.itemsize}")) % 2))


@pytest.mark.parametrize(
    ("name", "mode"), [("f16", "rn"), ("bf16", "rn"), *itertools.product(["f32"], ["rn", "rz", "rm", "rp"])]
)
def test_a_multiply_add_rounds_once(apply, name, mode):
    a, b, c = np.random.default_rng(0).standard_normal((3, 500)).astype(FLOATS[name])
    exact = (Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True))
    assert_same(apply(f"fma.{mode}.{name}", a.dtype, a, b, c), [float(rounded(x, a.dtype, mode)) for x in exact])


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_float_of_16_bits_and_every_tie(apply, name):
    every = np.arange(1 << 16, dtype="u2").view(FLOATS[name])
    assert_same(wide := apply(f"cvt.f32.{name}", "f4", every), every)
    ties = (wide[:-1] / 2 + wide[1:] / 2)[::3]
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), floats(np.float32)])
    x = np.append(x, np.array([65519.99, 65520, 3.39e38, 3.4e38], "f4"))
    assert_same(apply(f"cvt.rn.{name}.f32", every.dtype, x), x.astype(every.dtype))
    packed = apply(f"cvt.rn.{name}x2.f32", "u4", x, -x).view(every.dtype)
    assert_same(packed, np.stack([-x, x], 1).ravel().astype(every.dtype))


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
@pytest.mark.parametrize(("result", "source"), [("f16", "f32"), ("f32", "f64"), ("f32", "u64"), ("f64", "s64")])
def test_directed_rounding(apply, mode, result, source):
    random = np.random.default_rng(0)
    x = (random.standard_normal(200) * 2.0 ** random.integers(-30, 20, 200)).astype(FLOATS.get(source))
    x = integers(INTEGERS[source]) if source in INTEGERS else x
    expected = [rounded(Fraction(each), FLOATS[result], mode) for each in x.tolist()]
    np.testing.assert_array_equal(apply(f"cvt.{mode}.{result}.{source}", FLOATS[result], x), expected)


@pytest.mark.parametrize(
    "types", ["rzi.s32.f32", "rni.u16.f32", "rmi.s16.f16", "rpi.u32.f64", "rzi.s64.f32", "rzi.u64.f64"]
)
def test_a_float_saturates_as_an_integer(apply, types):
    mode, result, source = types.split(".")
    x = np.append(floats(FLOATS[source]), (2.0 ** np.array([15, 16, 31, 32, 63, 64])).astype(FLOATS[source]))
    whole, limits = (
        {"rzi": math.trunc, "rni": round, "rmi": math.floor, "rpi": math.ceil}[mode],
        np.iinfo(INTEGERS[result]),
    )
    of_nan = 1 << limits.bits - 1 if "64" in types else 0
    expected = [of_nan if each != each else whole(min(max(each, limits.min), limits.max)) for each in x.tolist()]
    np.testing.assert_array_equal(apply(f"cvt.{types}", limits.dtype, x), wrapped(expected, limits.dtype))


LANE = np.arange(64) % 32


@pytest.mark.parametrize(
    ("operands", "source"),
    [
        ("bfly.b32 %r3|%p0, %t, 5, 31", LANE ^ 5),
        ("idx.b32 %r3|%p0, %t, 7, 31", LANE * 0 + 7),
        ("idx.b32 %r3|%p0, %t, 9, 0x181F", LANE // 8 * 8 + 1),  # within groups of 8
        ("up.b32 %r3|%p0, %t, 3, 0", np.where(LANE >= 3, LANE - 3, -1)),
        ("down.b32 %r3|%p0, %t, 3, 0x101F", np.where(LANE % 16 < 13, LANE + 3, -1)),
    ],
)
def test_shuffles_after_lanes_have_parted(run, operands, source):
    """The lanes leave a loop one by one, and some come back from code that lies behind the shuffle."""
    body = f"""mov.u32 %r2, 0; AGAIN: add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, %t; @%p1 bra AGAIN;
        setp.lt.u32 %p1, %t, 9; @%p1 bra AWAY;
        BACK: shfl.sync.{operands}, -1;
        selp.u32 %r4, 1, 0, %p0; mad.wide.u32 %d0, %t, 8, %at0; st.global.v2.b32 [%d0], {{%r3, %r4}}; ret;
        AWAY: bra BACK;"""
    (found,) = run(module(body), np.zeros((64, 2), "i4"), threads=64)
    np.testing.assert_array_equal(found[:, 0], np.arange(64) - LANE + np.where(source < 0, LANE, source))
    np.testing.assert_array_equal(found[:, 1], source >= 0)


def test_votes_and_sums_of_a_warp(run):
    body = """setp.lt.u32 %p0, %t, 5; vote.sync.ballot.b32 %r2, !%p0, -1; vote.sync.all.pred %p1, %p0, -1;
        selp.u32 %r3, 1, 0, %p1; redux.sync.add.u32 %r4, %t, -1; redux.sync.max.s32 %r5, %t, -1;
        mad.wide.u32 %d0, %t, 16, %at0; st.global.v4.b32 [%d0], {%r2, %r3, %r4, %r5};"""
    assert run(module(body), np.zeros((32, 4), "i4"))[0].tolist() == [[-32, 0, sum(range(32)), 31]] * 32


@pytest.mark.parametrize(("name", "depth"), [("f16", 16), ("bf16", 16), ("f16", 8)])
def test_a_product_of_matrices_from_shared_memory(run, name, depth):
    """`ldmatrix` is made to feed `mma`, so this spells out no layout but that of the sums. B is stored by rows."""
    a_parts, b_parts = (
        ", ".join(f"%r{at}" for at in range(start, start + n)) for start, n in ((10, depth // 4), (14, depth // 8))
    )
    body = f"""mov.u32 %r2, tile; mad.lo.u32 %r3, %t, 16, %r2; mul.wide.u32 %d0, %t, 16;
        add.u64 %d1, %d0, %at0; ld.global.v2.b64 {{%d2, %d3}}, [%d1]; st.shared.v2.b64 [%r3], {{%d2, %d3}};
        add.u64 %d1, %d0, %at1; ld.global.v2.b64 {{%d2, %d3}}, [%d1]; st.shared.v2.b64 [%r3+512], {{%d2, %d3}};
        bar.sync 0;
        rem.u32 %r4, %t, 16; div.u32 %r5, %t, 16; mad.lo.u32 %r4, %r4, 32, %r2; mad.lo.u32 %r4, %r5, 16, %r4;
        ldmatrix.sync.aligned.m8n8.x{depth // 4}.shared.b16 {{{a_parts}}}, [%r4];
        ldmatrix.sync.aligned.m8n8.x{depth // 8}.trans.shared.b16 {{{b_parts}}}, [%r3+512];
        mad.wide.u32 %d1, %t, 8, %at2;
        ld.global.v2.b32 {{%r20, %r21}}, [%d1]; ld.global.v2.b32 {{%r22, %r23}}, [%d1+256];
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32
            {{%r20, %r21, %r22, %r23}}, {{{a_parts}}}, {{{b_parts}}}, {{%r20, %r21, %r22, %r23}};
        st.global.v2.b32 [%d1], {{%r20, %r21}}; st.global.v2.b32 [%d1+256], {{%r22, %r23}};"""
    a, b, c = (np.random.default_rng(shape).integers(-99, 99, shape) for shape in ((16, 16), (32, 8), (16, 8)))
    text = module(body, 3, ".shared .align 16 .b8 tile[1024];")
    found = run(text, a.astype(FLOATS[name]), b.astype(FLOATS[name]), c.astype("f4"))[2]
    np.testing.assert_array_equal(found, a[:, :depth] @ b[:depth] + c)


@pytest.mark.needs_compiler
def test_code_that_others_wrote(run_python):
    """IREE has its own idea of the layouts of `mma`. NVIDIA's library has calls, tables, carries and roundings."""
    code = f"""
        import sys; sys.path.append({str(Path(building.__file__).parents[1])!r})
        import ml_dtypes, numpy as np, shortrt as srt
        from standins.counting import counting

        products = [("f16", "f32", np.float16), ("f16", "f16", np.float16), ("bf16", "f32", ml_dtypes.bfloat16)]
        functions = {{"sin": np.sin, "tan": np.tan, "log": np.log, "cbrt": np.cbrt, "atan": np.arctan}}
        text = "".join(
            '''func.func @A_B(%x: tensor<128x128xA>, %y: tensor<128x128xA>) -> tensor<128x128xB> {{
                %zero = arith.constant dense<0.0> : tensor<128x128xB>
                %z = linalg.matmul ins(%x, %y : tensor<128x128xA>, tensor<128x128xA>) outs(%zero : tensor<128x128xB>)
                    -> tensor<128x128xB>
                return %z : tensor<128x128xB> }}'''.replace("A", given).replace("B", summed)
            for given, summed, _ in products
        )
        text += "".join(
            '''func.func @F_of(%x: tensor<64xf64>) -> tensor<64xf64> {{
                %y = math.F %x : tensor<64xf64>
                return %y : tensor<64xf64> }}'''.replace("F", name)
            for name in functions
        )
        program = srt.loads(text, "cuda", flags=["--iree-input-demote-f64-to-f32=false"])
        x, y = np.random.default_rng(0).integers(-3, 4, (2, 128, 128))
        for given, summed, dtype in products:
            with counting() as launches:
                assert (getattr(program, given + "_" + summed)(x.astype(dtype), y.astype(dtype)).numpy() == x @ y).all()
            assert sum(launch.mma for launch in launches) == 128**3
        x = np.geomspace(1e-300, 1e300, 64)
        for name, function in functions.items():
            np.testing.assert_allclose(getattr(program, name + "_of")(x).numpy(), function(x), rtol=1e-14)
    """
    done = run_python(code, env=building.environment("cuda"))
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
