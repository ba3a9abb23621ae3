"""Every element-wise operator and conversion against NumPy in a higher precision, at special and at random values."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.dtypes import BITS, TO_MLIR, kind
from shortrt.formats.vmfb.cpu import host_architecture
from shortrt.kernels.arithmetic import OPERATORS, compute, constant, convert, register_type
from shortrt.kernels.arithmetic.conversions import wrapped
from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.targets.table import machine_for

COUNT = 4096
TYPES = [dtype for dtype in TO_MLIR if kind(dtype) != "c"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Case(NamedTuple):
    """An operand is an array, or a NumPy scalar for a constant. A float may be `ulps` out, and `slack` besides."""

    operator: str
    operands: tuple
    expected: np.ndarray
    dtype: np.dtype
    attributes: dict = {}  # noqa: RUF012
    ulps: float = 0
    slack: np.ndarray | float = 0


def words(array):
    return array.view(f"u{array.itemsize}").astype(np.uint64).view(np.int64)


def program(cases, machine):
    """One kernel for all the cases, and its argument. Each element travels in the low bits of an int64."""
    arrays = list({id(x): x for case in cases for x in case.operands if np.ndim(x)}.values())
    host, k = Host(machine), Kernel("cases", machine, typed=True)
    given = host.tensor((len(arrays), COUNT), "i64")
    source, target, lanes = k.input(given).pointer, k.output([len(cases), COUNT], "i64"), 1 if machine.gpu else k.lanes
    place, loaded = k.distribute(COUNT // lanes, 1) * lanes, {}
    for at, array in enumerate(arrays):
        x, element = (source + (place + at * COUNT)).get(lanes), register_type(array.dtype)
        x = x if array.itemsize == 8 else x.cast("trunci", f"i{element[1:]}")
        loaded[id(array)] = x.cast("bitcast", element) if element[0] == "f" else wrapped(x, array.dtype)
    for at, case in enumerate(cases):
        operands = [loaded[id(x)] if np.ndim(x) else constant(k, x, x.dtype) for x in case.operands]
        dtypes = [x.dtype for x in case.operands]
        if case.operator == "Cast":
            y = convert(k, *operands, *dtypes, case.dtype)
        else:
            y = compute(k, case.operator, operands, dtypes, **case.attributes)
        assert y.element == register_type(case.dtype)
        y = y.cast("bitcast", f"i{y.element[1:]}") if y.is_float else y
        (target + (place + at * COUNT)).put(y if y.element == "i64" else y.cast("extui", "i64"))
    host.begin("public @main", [given], k.results)
    host.end(*host.call(k))
    return host.text(), np.stack([words(array) for array in arrays])


def mistakes(case, got):
    """Where the result is wrong. A device may take a subnormal float32 or float64 for zero, at either end."""
    expected = case.expected.astype(case.dtype)
    if kind(case.dtype) != "f":
        return got != expected
    info, wide = ml_dtypes.finfo(case.dtype), got.astype(np.longdouble if got.itemsize > 2 else np.float64)
    rounded = expected.astype(wide.dtype)
    is_right = (wide == rounded) & (np.signbit(wide) == np.signbit(rounded)) | np.isnan(wide) & np.isnan(rounded)
    if case.ulps:
        unit = np.maximum(np.ldexp(wide.dtype.type(info.eps), np.frexp(rounded)[1] - 1), float(info.smallest_subnormal))
        is_right |= ((case.expected != 0) | (case.slack > 0)) & (
            abs(wide - case.expected) <= case.ulps * unit + case.slack
        )
    if info.minexp <= -126 and info.nmant:
        is_right |= (rounded != 0) & (abs(rounded) < 2 * float(info.tiny)) & (abs(wide) < 2 * float(info.tiny))
    return ~is_right


def check(cases, device, chip=None, **machine):
    target = resolve_target(chip or device)
    text, argument = program(cases, machine_for(target)._replace(**machine))
    results = srt.load(build(text, target), device)(argument).numpy()
    failures = []
    for case, result in zip(cases, results, strict=True):
        got = result.astype(f"u{case.dtype.itemsize}").view(case.dtype)
        if len(wrong := np.flatnonzero(mistakes(case, got))):
            operands = [x[wrong[:4]] if np.ndim(x) else x for x in case.operands]
            failures.append(
                f"{case.operator} {case.attributes} is wrong {len(wrong)} times: {operands!r} gives "
                f"{got[wrong[:4]]!r}, not {case.expected[wrong[:4]]}"
            )
    assert not failures, "\n".join(failures)


@pytest.fixture(params=["own", "cpu:x86-64"])
def run(request, device):
    """The oldest x86 has no fused multiply-add, and no instructions that round or that convert float16."""
    is_cpu, chip = device.uri.startswith("local"), None if request.param == "own" else request.param
    if device.uri == "local-sync" or (chip and not (is_cpu and host_architecture() == "x86_64")):
        pytest.skip("another device covers it")
    return lambda cases: check(cases, device, chip)


def floats(dtype, seed=0):
    """Special values first, then numbers of every size, of moderate sizes, near 1, and near quarter turns."""
    random, info, part = np.random.default_rng(seed), ml_dtypes.finfo(dtype), COUNT // 8
    limit = math.log(info.max)
    special = [0, math.inf, math.nan, 1, 0.5, 1.5, 2, 2.5, 3, float(info.max), 4 * float(info.tiny), 2**info.nmant + 1]
    # Of all floats, these lie closest to a whole number of quarter turns.
    special.append({4: 16367173 * 2.0**72, 8: 6381956970095103 * 2.0**797}.get(dtype.itemsize, 11))
    special = np.array([*special, *(-x for x in special)])
    sizes = [
        2 ** random.uniform(info.minexp + 2, info.maxexp - 0.01, part),
        2 ** random.uniform(max(-30, info.minexp + 2), min(30, info.maxexp - 1), part),
        random.uniform(0, 1.2 * limit, part),
        random.uniform(0, 7, part),
        random.uniform(0, 1.1, part),
        1 + random.uniform(-1, 1, part) ** 7,
        np.round(2 ** random.uniform(0, min(30, info.maxexp - 2), part // 2)) * (np.pi / 2),
        limit + random.uniform(-1, 1, part // 2),
    ]
    pairs = np.repeat(special, len(special)) if seed % 2 else np.tile(special, len(special))
    others = random.permutation(np.concatenate(sizes)) * random.choice([-1, 1], 7 * part)
    return np.concatenate([pairs, others])[:COUNT].astype(dtype)


def integers(dtype, seed=0):
    random, info = np.random.default_rng(seed), ml_dtypes.iinfo(dtype)
    special = [0, 1, 2, 3, -1, -2, info.bits - 1, info.bits, info.min, info.min + 1, info.max, info.max // 2 + 1]
    special = np.array([x % 2**64 for x in special], np.uint64).view(np.int64)
    pairs = np.repeat(special, len(special)) if seed % 2 else np.tile(special, len(special))
    others = random.integers(-(2**63), 2**63, COUNT) >> random.integers(0, 64, COUNT)
    return np.concatenate([pairs, others])[:COUNT].astype(dtype)


def erfc(x):
    return np.array([math.erfc(each) for each in x], x.dtype)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elu(x, alpha):
    return np.where(x < 0, alpha * np.expm1(x), x)


# An operator, its formula, the units in the last place that it may be out, and its attributes.
UNARY = [
    *((name, getattr(np, name.lower()), 0, {}) for name in ("Abs", "Ceil", "Floor", "Round", "Sign")),
    *((name, getattr(np, name.lower()), 2, {}) for name in ("Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Sqrt")),
    *((name, getattr(np, name.lower()), 3, {}) for name in ("Sin", "Cos", "Sinh", "Cosh", "Tanh")),
    *((f"A{name}", getattr(np, f"arc{name}"), 3, {}) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    ("Tan", np.tan, 5, {}),
    ("Neg", np.negative, 0, {}),
    ("Erf", lambda x: np.array([math.erf(each) for each in x]), 3, {}),
    ("Relu", lambda x: np.where(x < 0, 0, x), 0, {}),
    ("LeakyRelu", lambda x: np.where(x < 0, x * 0.375, x), 1, {"alpha": 0.375}),
    ("ThresholdedRelu", lambda x: np.where(x > 1.5, x, 0), 0, {"alpha": 1.5}),
    ("Shrink", lambda x: np.where(x < -2, x + 1, np.where(x > 2, x - 1, 0)), 1, {"bias": 1.0, "lambd": 2.0}),
    ("Sigmoid", sigmoid, 3, {}),
    ("Softplus", lambda x: np.logaddexp(x, 0), 3, {}),
    ("Softsign", lambda x: x / (1 + abs(x)), 2, {}),
    ("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0)), 5, {}),
    ("Elu", lambda x: elu(x, 1.5), 3, {"alpha": 1.5}),
    ("Selu", lambda x: elu(x, 1.5) * 3, 4, {"alpha": 1.5, "gamma": 3.0}),
    ("Celu", lambda x: np.where(x < 0, 3 * np.expm1(x / 3), x), 4, {"alpha": 3.0}),
]
# These are a small difference far below zero, and so are right only in proportion to their operand.
GATES = [
    ("HardSigmoid", lambda x: np.clip(x * 0.25 + 0.75, 0, 1), 1, {"alpha": 0.25, "beta": 0.75}),
    ("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 2, {}),
    ("Gelu", lambda x: x * erfc(-x / np.sqrt(x.dtype.type(2))) / 2, 3, {}),
    ("Gelu", lambda x: x * sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)), 3, {"approximate": "tanh"}),
]
COMPARISONS = {
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
BOOL = np.dtype(bool)


def widen(x):
    return x.astype(np.longdouble if x.itemsize == 8 else np.float64)


def float_cases(dtype):
    a, b, eps = floats(dtype), floats(dtype, 1), float(ml_dtypes.finfo(dtype).eps)
    x, y, random = widen(a), widen(b), np.random.default_rng(2)
    tiny = float(ml_dtypes.finfo(dtype).tiny)
    for name, formula, ulps, attributes in UNARY:
        slack = 1000 * tiny * (name == "Mish")  # e^x is subnormal before its product with x is
        yield Case(name, (a,), formula(x), dtype, attributes, ulps, slack)
    for name, formula, ulps, attributes in GATES:
        yield Case(name, (a,), formula(x), dtype, attributes, ulps, 2 * eps * np.minimum(abs(x), 8))
    for name, formula in {**ARITHMETIC, "Div": np.divide}.items():
        yield Case(name, (a, b), formula(x, y), dtype, ulps=1)
    for name, formula in COMPARISONS.items():
        yield Case(name, (a, b), formula(x, y), BOOL)
    yield Case("Equal", (a, a), x == x, BOOL)
    yield Case("IsNaN", (a,), np.isnan(x), BOOL)
    yield Case("IsInf", (a,), np.isinf(x), BOOL)
    yield Case("IsInf", (a,), x == -np.inf, BOOL, {"detect_positive": 0})
    yield Case("Max", (a, b), np.where((x < y) | np.isnan(y), y, x), dtype)
    yield Case("MaxOfNumbers", (a, b), np.where(x < y, y, x), dtype)
    yield Case("ExpOfNegative", (-abs(a),), np.exp(-abs(x)), dtype, ulps=3)
    yield Case("Min", (a, b), np.where((x > y) | np.isnan(y), y, x), dtype)
    yield Case("Clip", (a, dtype.type(-1), dtype.type(2)), np.clip(x, -1, 2), dtype)
    yield Case("PRelu", (a, b), np.where(x > 0, x, x * y), dtype, ulps=1)
    yield Case("LogAddExp", (abs(a) + 1, b), np.logaddexp((abs(a) + 1).astype(x.dtype), y), dtype, ulps=3)
    yield Case("Where", (x < y, a, b), np.where(x < y, x, y), dtype)
    yield Case("Mod", (a, b), np.fmod(x, y), dtype, {"fmod": 1})
    yield Case("Mod", (a, b), np.mod(x, y), dtype, ulps=0.51)
    yield Case("Mod", (dtype.type(7.5), b), np.fmod(7.5, y), dtype, {"fmod": 1})

    yield Case("Pow", (a, b), x**y, dtype, ulps=2)
    yield Case("Pow", (dtype.type(-2), b), (-2) ** y, dtype, ulps=2)
    in_range = (random.uniform(-1, 1, COUNT) * math.log(ml_dtypes.finfo(dtype).max) / np.log(abs(x))).astype(dtype)
    in_range[abs(in_range) < tiny] = 1
    yield Case("Pow", (abs(a), in_range), abs(x) ** widen(in_range), dtype, ulps=3)
    whole = integers(np.int32, 1)
    yield Case("Pow", (a, whole), x**whole, dtype, ulps=3, slack=np.where(abs(whole) > 2**24, abs(x**whole) / 1e5, 0))
    for fixed in (-2, -0.5, 0.5, 3):
        yield Case("Pow", (a, dtype.type(fixed)), x ** np.full_like(x, fixed), dtype, ulps=3)
    base = random.integers(2, 40, COUNT)  # and powers that the type holds, which must be exact
    exponent = (random.uniform(0, 1, COUNT) * -math.log(eps) / np.log(base)).astype(int)
    yield Case("Pow", ((-base).astype(dtype), exponent.astype(dtype)), (-base) ** exponent, dtype)


def integer_cases(dtype):
    a, b, exponent = integers(dtype), integers(dtype, 1), integers(np.int8, 1)
    width, is_signed = BITS[dtype], kind(dtype) == "i"

    def case(name, formula, *operands, **attributes):
        exact = [formula(*map(int, each)) for each in zip(*np.broadcast_arrays(*operands), strict=True)]
        wrapped = np.array([int(x) % 2**64 for x in exact], np.uint64).astype(np.int64)
        return Case(name, operands, wrapped, BOOL if name in COMPARISONS else dtype, attributes)

    def quotient(x, y):
        return y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)

    for name, special in [
        *zip(ARITHMETIC, ("add", "sub", "mul"), strict=True),
        *zip(COMPARISONS, ("eq", "lt", "gt", "le", "ge"), strict=True),
        *((f"Bitwise{name}", name.lower()) for name in ("And", "Or", "Xor")),
    ]:
        yield case(name, getattr(int, f"__{special}__"), a, b)
    yield case("Div", quotient, a, b)
    yield case("Mod", lambda x, y: y and x % y, a, b)
    yield case("Mod", lambda x, y: y and x - quotient(x, y) * y, a, b, fmod=1)
    yield case("Max", max, a, b)
    yield case("Min", min, a, b)
    yield case("Clip", lambda x, low, high: min(max(x, low), high), a, b, dtype.type(5))
    yield case("PRelu", lambda x, slope: x * slope if x < 0 else x, a, b)
    yield case("BitShift", lambda x, n: x << n if 0 <= n < width else 0, a, b, direction="LEFT")
    yield case("BitShift", lambda x, n: x >> (n if 0 <= n < width else width), a, b, direction="RIGHT")
    yield case("Pow", lambda x, n: pow(x, n, 2**64) if n >= 0 else x ** (n % 2) * (abs(x) == 1), a, exponent)
    yield case("Pow", lambda x, n: x**n, a, np.int64(3))
    yield case("Div", quotient, dtype.type(7), b)
    yield case("BitShift", lambda x, n: x << n if 0 <= n < width else 0, dtype.type(1), b, direction="LEFT")
    yield case("Abs", abs, a)
    yield case("Neg", lambda x: -x, a)
    yield case("BitwiseNot", lambda x: ~x, a)
    yield case("Sign", lambda x: (x > 0) - (x < 0), a)
    yield case("Relu", lambda x: max(x, 0), a)
    if width == 32 and is_signed:
        yield case("Shrink", lambda x: x + 1 if x < -2 else x - 1 if x > 2 else 0, a, bias=1.0, lambd=2.0)
        yield case("Pow", lambda x, n: x**n, a % 20, (exponent % 8).astype(np.float32))


def bool_cases():
    a, b = np.random.default_rng(0).integers(0, 2, (2, COUNT)).astype(bool)
    logic = {name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor")}
    for name, formula in {**COMPARISONS, **logic, "Max": np.maximum, "Min": np.minimum, "Add": np.add}.items():
        yield Case(name, (a, b), formula(a, b), BOOL)
    yield Case("Not", (a,), ~a, BOOL)


def truncated(x, target):
    """As x86 does it: through the signed type of 32 or 64 bits, whose least number stands for all that do not fit."""
    top = 2**63 if target.itemsize == 8 or target == np.uint32 else 2**31

    def one(number):
        if target == np.uint64 and number >= top:
            return int(number) if number < 2 * top else 0
        return int(number) if abs(number) < top else -top

    return np.array([one(number) % 2**64 for number in x.astype(np.float64).tolist()], np.uint64).astype(np.int64)


def ties(source, target):
    """Halfway between neighbours in a narrow type, and just either side of that; then what they must round to."""
    codes = np.random.default_rng(0).integers(
        0, np.array(ml_dtypes.finfo(target).max).view(f"u{target.itemsize}"), COUNT
    )
    below, above = ((codes + n).astype(f"u{target.itemsize}").view(target).astype(source) for n in (0, 1))
    middle, side = below + (above - below) / 2, np.arange(COUNT) % 3
    x = np.choose(side, [np.nextafter(middle, below), middle, np.nextafter(middle, above)])
    return x, np.where((side == 0) | (side == 1) & (codes % 2 == 0), below, above)


def cast_cases(sources):
    for source in sources:
        if source == BOOL:
            x = integers(np.int8) > 0
        elif kind(source) != "f":
            x = integers(source)
        else:
            x = np.arange(COUNT).astype(np.uint8).view(source) if source.itemsize == 1 else floats(source)
        plain = x.astype(np.float32 if kind(source) == "f" else np.int16) if source.itemsize == 1 else x
        # The short types reach all others by way of float32 or int32.
        for target in TYPES if source.itemsize > 2 else named("bool", "uint4", "int16", "uint64", "float16", "float32"):
            if {source.name, target.name} == {"float64", "float8_e8m0fnu"}:  # whose least is a subnormal float32
                normal = np.where(abs(plain) < 2.0**-126, 1, plain).astype(source)
                yield Case("Cast", (normal,), normal.astype(np.float32), target)
            elif kind(source) == "f" and kind(target) in "iu":
                yield Case("Cast", (x,), truncated(x, target), target)
            elif kind(target) == "f" and target.itemsize < 4:
                yield Case("Cast", (x,), plain.astype(np.float32), target)
                if source in (np.float32, np.float64) and ml_dtypes.finfo(target).nmant:
                    halfway, rounded = ties(source, target)
                    yield Case("Cast", (halfway,), rounded, target)
            else:
                yield Case("Cast", (x,), plain, target)


def named(*names):
    return [dtype for dtype in TYPES if dtype.name in names]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", named("float32", "float64"), ids=str)
def test_floats(run, dtype):
    run(list(float_cases(dtype)))


@pytest.mark.slow
def test_narrow_floats(run):
    wanted = ("Add", "Exp", "Less", "Where", "Clip", "Neg", "IsNaN")
    run([case for dtype in named("float16", "bfloat16") for case in float_cases(dtype) if case.operator in wanted])


@pytest.mark.slow
def test_integers_and_bools(run):
    types = named("int4", "uint4", "int8", "uint16", "int32", "int64", "uint64")
    run([*bool_cases(), *(case for dtype in types for case in integer_cases(dtype))])


@pytest.mark.slow
def test_conversions(run):
    run(list(cast_cases(TYPES)))


@pytest.mark.slow
def test_scalars():
    cases = [*float_cases(np.dtype(np.float32)), *integer_cases(np.dtype(np.int64)), *cast_cases(named("float32"))]
    check(cases, srt.device("local-sync"), lanes=1)


def test_every_operator_has_a_case():
    cases = [*float_cases(np.dtype(np.float32)), *integer_cases(np.dtype(np.int8)), *bool_cases()]
    assert {case.operator for case in cases} == set(OPERATORS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu:aarch64", "cuda:sm_80", "hip:gfx942"])
def test_it_compiles_for_other_devices(name):
    """Linking fails if anything has become a call to a library."""
    target, wide = resolve_target(name), named("float32", "float64")
    cases = [*(case for dtype in wide for case in float_cases(dtype)), *integer_cases(np.dtype(np.int64))]
    cases += cast_cases([*wide, *named("float16", "uint64")])
    assert b"cases" in build(program(cases, machine_for(target))[0], target).read_bytes()
