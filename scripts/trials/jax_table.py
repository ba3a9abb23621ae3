"""JAX's operations, each with the values at which implementations part: NaN, infinities, zeros, ties and limits."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shortrt.dtypes import Array, kind

NAN, INF = np.nan, np.inf
# There are no subnormal numbers here, since JAX itself flushes them to zero in some operations and not in others.
FLOATS = [NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 7, 0.49999997, 0.999, 1e-4, -1e-12, 20]
FLOATS += [-20, 88.5, -100, 300.7, -200.2, 70000, 8388609, 2**31, -(2**31), 5e9, 1e19, -1e30, 3e38]
PLAIN = [NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, -3, 7.25, 1e-4, 100]
INDICES = np.array([0, 2, 2, -1, -4, -5, 3, 4, 9, 2**31 - 1, -(2**31), 2], np.int32)
INSIDE = np.array([2, 0, 2, 3, 2, 0], np.int32)


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Array, ...]
    absolute: float = 0  # the error allowed beside the relative one. With none, the sign of a zero counts too

    @property
    def is_wide(self) -> bool:
        """Whether JAX needs its 64-bit mode."""
        return "int64" in self.name or "float64" in self.name


def edges(element: Any, floats: Sequence[float] = FLOATS) -> Array:
    dtype = np.dtype(element)
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) == "f":
        with np.errstate(over="ignore"):
            values = np.array(floats).astype(dtype)
        is_subnormal = (values != 0) & (np.abs(values.astype(np.float64)) < float(jnp.finfo(dtype).tiny))
        return np.asarray(values[~is_subnormal])
    limits = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, 100, -1, -2, -7, limits.bits - 1, limits.bits, limits.bits + 1, 2**24 + 1]
    numbers += [limits.max, limits.max - 1, limits.max // 2 + 1, limits.min, limits.min + 1]
    return np.array(sorted({n for n in numbers if limits.min <= n <= limits.max}), dtype)


def combinations(values: Array, count: int = 2) -> tuple[Array, ...]:
    return tuple(each.ravel() for each in np.meshgrid(*[values] * count))


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rows(element: Any) -> Array:
    """Rows of edge values with ties. Among floats each of NaN, the infinities and the zeros has some to itself."""
    dtype, random = np.dtype(element), np.random.default_rng(0)
    if kind(dtype) != "f":
        values = edges(dtype)
        return np.concatenate([random.choice(values, (6, 7)), np.full((1, 7), values[0]), np.full((1, 7), values[-1])])
    table = [
        [1, 3, 3, -2, -2, 0.5, 3],
        [1, NAN, 3, 2, NAN, -1, 0],
        [NAN, 1, 2, INF, 4, 5, 6],
        [1, 2, -INF, 4, 5, 6, NAN],
        [-INF] * 7,
        [INF, 1, INF, -INF, 2, -INF, 0],
        [0.0, -0.0, 0.0, -0.0, -1, -0.0, 0.0],
        [-1, -2, -3, -1, -INF, -3, -2],
    ]
    return np.array(table).astype(dtype)


def _named(names: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    modules = {"lax": lax, "jnp": jnp, "nn": jax.nn}
    for name in names.split():
        module, _, function = name.rpartition(".")
        yield name, getattr(modules[module or "lax"], function)


def _each(names: str, types: str, make: Callable[[str], tuple[Array, ...]], absolute: float = 0) -> Iterator[Case]:
    for element, (name, function) in itertools.product(types.split(), _named(names)):
        yield Case(f"{name} {element}", function, make(element), absolute)


def _one(element: str) -> tuple[Array, ...]:
    return (edges(element),)


def _two(element: str) -> tuple[Array, ...]:
    return combinations(edges(element))


def _floats() -> Iterator[Case]:
    exact = "abs neg sign floor ceil round jnp.round is_finite jnp.isnan jnp.signbit nn.relu"
    yield from _each(exact, "float32 float16 bfloat16 float64", _one)
    yield from _each("sqrt rsqrt cbrt square reciprocal log1p expm1 tanh", "float32", _one)
    smooth = "exp exp2 log jnp.log2 logistic asin acos atan sinh cosh asinh acosh atanh erf erfc erf_inv bessel_i0e"
    yield from _each(f"{smooth} nn.softplus nn.gelu nn.silu nn.elu nn.log_sigmoid nn.relu6", "float32", _one, 1e-6)
    yield from _each("sqrt exp log tanh logistic erf log1p", "float16 bfloat16 float64", _one, 1e-6)
    yield from _each("sin cos tan lgamma digamma", "float32", lambda t: (edges(t, [*PLAIN, 1e5]),), 1e-5)
    yield Case("sin of huge angles", lax.sin, (np.array([2**31, 1e19, -1e30], np.float32),), 1e-5)
    yield from _each("add sub mul div rem max min lt eq ne", "float32 float16 bfloat16 float64", _two)
    yield from _each("le gt ge nextafter atan2 pow jnp.copysign jnp.fmax jnp.heaviside", "float32", _two)
    derived = "jnp.mod jnp.floor_divide jnp.hypot jnp.logaddexp"
    yield from _each(derived, "float32", lambda t: combinations(edges(t, PLAIN)), 1e-6)
    yield from _each("clamp jnp.clip", "float32 int32 uint8", lambda t: combinations(edges(t, PLAIN), 3))
    x, (a, b) = edges("float32"), _two("float32")
    yield Case("integer_pow", lambda x: [x**n for n in (0, 1, 2, 3, -1, -2)], (x,))
    yield Case("pow by a constant", lambda x: [x**n for n in (0.0, 0.5, 2.0, -0.5, 3.0, 1.5)], (x,))
    yield Case("pow of a constant", lambda x: [n**x for n in (2.0, 0.0, 1.0, -2.0)], (x,))
    yield Case("pow by integers", lax.pow, (x, np.arange(len(x), dtype=np.int32) % 7 - 3))
    yield Case("arithmetic with constants", lambda x: [x * 0, x * 1, x / 3, x - x, x / x, jnp.minimum(x, 0)], (x,))
    yield Case("select", lambda a, b: jnp.where(a < b, a, b), (a, b))
    yield Case("nan_to_num", jnp.nan_to_num, (x,))
    yield Case("frexp", jnp.frexp, (x,))
    yield Case("reduce_precision", lambda x: [lax.reduce_precision(x, *n) for n in ((5, 10), (8, 7), (4, 0))], (x,))


def _integers() -> Iterator[Case]:
    types = "int32 uint32 int8 uint8 int64 uint64"
    yield from _each("neg sign bitwise_not population_count clz jnp.abs", types, _one)
    shifts = "shift_left shift_right_logical shift_right_arithmetic"
    yield from _each(f"add mul div rem max min lt ge {shifts}", types, _two)
    others = "sub eq bitwise_and bitwise_or bitwise_xor jnp.floor_divide jnp.mod jnp.true_divide"
    yield from _each(others, "int32 uint16", _two)
    yield from _each("jnp.power", "int32", lambda t: combinations(np.array([0, 1, 2, 3, 31, 40], np.int32)))
    yield from _each("jnp.gcd", "int32", lambda t: combinations(np.array([0, 1, -4, 6, 35], np.int32)))
    yield from _each("bitwise_and bitwise_or bitwise_xor max min lt ge eq jnp.add jnp.multiply", "bool", _two)
    by_zero = lambda x: [lax.rem(x, np.int32(0)), x + lax.div(np.int32(7), np.int32(0))]  # noqa: E731
    yield Case("division by a constant zero", by_zero, _one("int32"))
    yield Case("division by constants", lambda x: [x // 3, x % -3, x // -1, lax.div(x, np.int32(0))], _one("int32"))


def _conversions() -> Iterator[Case]:
    types = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16", "float32"]
    pairs = [(a, b) for a in ("float32", "int32", "uint32", "bool") for b in types if a != b]
    pairs += itertools.product(["int8", "uint8", "float16", "bfloat16"], ["int32", "uint16", "float32", "bool"])
    pairs += itertools.permutations(["int64", "uint64", "float64", "float32"], 2)
    pairs += [("float64", "int32"), ("int64", "uint8"), ("float16", "bfloat16"), ("bfloat16", "float16")]
    for source, target in pairs:
        yield Case(f"convert {source} to {target}", operator.methodcaller("astype", target), _one(source))
    for name in ("float8_e4m3fn", "float8_e5m2"):
        yield Case(f"convert through {name}", functools.partial(_through, name), _one("float32"))
    yield Case("convert through int4", functools.partial(_through, "int4"), (np.array([0, 7, -8, 3], np.int32),))
    for name in ("bfloat16", "float8_e4m3fn", "int4"):
        yield Case(f"constants of {name}", functools.partial(_with_constants, name), (np.array([1], np.float32),))
    yield Case(
        "convert constants", lambda x: x + jnp.asarray(edges("float32")).astype("int32"), (np.array([0], np.int32),)
    )
    for source, target in [("float32", "int32"), ("uint32", "float32"), ("int32", "uint8"), ("int16", "bfloat16")]:
        function = functools.partial(lax.bitcast_convert_type, new_dtype=target)
        yield Case(f"bitcast {source} to {target}", function, _one(source))
    yield Case("bitcast uint8 to int32", lambda x: x.view("int32"), (np.arange(120, 136, dtype=np.uint8),))


def _through(element: str, x: Any) -> Any:
    return x.astype(element).astype(x.dtype)


def _with_constants(element: str, x: Any) -> Any:
    """MLIR spells a few elements, many, and many equal ones each in its own way."""
    few = np.array([1, -2, 7] if element == "int4" else [0.3, -0.0, NAN], np.float32)
    constants = few, np.tile(few, 50), np.full(3, few[1])
    return [x * jnp.asarray(each.astype(element)).astype(x.dtype) for each in constants]


def _along(names: str, types: str, absolute: float = 0, **options: Any) -> Iterator[Case]:
    for case in _each(names, types, lambda element: (rows(element),), absolute):
        yield case._replace(function=functools.partial(_on_both_axes, functools.partial(case.function, **options)))


def _on_both_axes(function: Callable[..., Any], x: Any) -> Any:
    return function(x, axis=1), function(x, axis=0)


def _reductions() -> Iterator[Case]:
    yield from _along("jnp.max jnp.min jnp.argmax jnp.argmin", "float32 bfloat16 int32 uint32 uint8 bool int64", 1e-30)
    yield from _along("jnp.sum jnp.prod jnp.cumsum", "float32 float16 int32 uint32 int8", 1e-6)
    yield from _along("jnp.any jnp.all", "bool float32")
    yield from _along("cummax cummin cumprod", "float32 int32", 1e-6)
    yield from _along("cumsum cummax", "uint8", reverse=True)
    statistics = "jnp.mean jnp.var jnp.nanmax jnp.nansum jnp.nanargmax jnp.median cumlogsumexp"
    yield from _along(f"{statistics} nn.softmax nn.log_softmax nn.logsumexp", "float32", 1e-6)
    yield from _along("jnp.sort jnp.argsort", "float32 float16 int32 uint32 int8 bool float64")
    x, n = rows("float32"), rows("int32")
    yield Case("sort descending", lambda x: jnp.argsort(x, descending=True), (x,))
    yield Case("sort by two keys", lambda n, x: lax.sort((n % 2, x, n), num_keys=2), (n, x))
    yield Case("searchsorted", lambda x: jnp.searchsorted(jnp.sort(x[1]), x), (x,))
    yield Case("unique", lambda n: jnp.unique(n, size=9, return_counts=True), (n,))
    yield Case("nonzero", lambda x: jnp.nonzero(x > 2, size=20), (x,))
    for element in ("float32", "int32", "uint8"):
        yield Case(f"top_k {element}", lambda x: lax.top_k(x, 5), (rows(element),))
    yield Case("top_k along the first axis", lambda x: lax.top_k(x, 3, axis=0), (x,))
    yield Case("reduce bits", lambda n: [lax.reduce_or(n, [1]), lax.reduce_and(n, [0]), lax.reduce_xor(n, [1])], (n,))
    yield Case("reduce from a start", lambda x: [x.max(1, initial=2), lax.reduce(x, 5.0, lax.min, [0])], (x,), 1e-30)
    yield Case("reduce by a function", lambda x: lax.reduce(x, 0.0, lambda a, b: abs(a) + abs(b), [1]), (x,), 1e-6)
    yield Case("reduce nothing", lambda x: [x[:0].sum(0), x[:0].prod(0), x[:0].max(0, initial=-INF)], (x,))
    yield Case("argmax of everything", lambda x: [x.argmax(), x[0].argmin(), x[4].argmax()], (x,))
    yield Case("associative_scan", lambda x: lax.associative_scan(jnp.add, x, axis=1), (x,), 1e-6)


def _windows() -> Iterator[Case]:
    def pool(start: Any, combine: Any, x: Any, **options: Any) -> Any:
        return lax.reduce_window(x, np.array(start, x.dtype), combine, (2, 3), (2, 1), ((1, 0), (1, 2)), **options)

    x, n = rows("float32"), rows("int32")
    for name, start, combine in [("max", -INF, lax.max), ("min", INF, lax.min), ("sum", 0, lax.add)]:
        for variant, options in {"": {}, " spread": {"base_dilation": (2, 1)}}.items():
            yield Case(f"{name} pool{variant}", functools.partial(pool, start, combine, **options), (x,), 1e-6)
        yield Case(f"{name} pool dilated", functools.partial(pool, start, combine, window_dilation=(2, 2)), (x,), 1e-6)
    yield Case("max pool of integers", functools.partial(pool, -(2**31), lax.max), (n,))
    yield Case("sum pool of integers", functools.partial(pool, 0, lax.add), (n,))
    yield Case("product pool", functools.partial(pool, 1, lax.mul), (x,), 1e-6)
    yield Case("gradient of a max pool", jax.grad(lambda x: pool(-INF, lax.max, x).sum()), (x,), 1e-6)

    def convolve(x: Any, weights: Any, padding: Any = "SAME", **options: Any) -> Any:
        return lax.conv_general_dilated(x, weights, (1, 2), padding, **options)

    image, weights = normal(2, 4, 6, 7), normal(6, 4, 3, 2)
    holed = image.copy()
    holed[0, 0, 0, 0], holed[1, 2, 3, 3] = NAN, INF
    variants: dict[str, dict[str, Any]] = {
        "padded": {},
        "cropped": {"padding": ((-1, 2), (0, -1))},
        "transposed": {"padding": ((2, 2), (1, 0)), "lhs_dilation": (2, 3)},
        "dilated": {"rhs_dilation": (2, 2)},
        "of batch groups": {"batch_group_count": 2},
    }
    for name, options in variants.items():
        yield Case(f"convolution {name}", functools.partial(convolve, **options), (holed, weights), 1e-5)
    grouped = functools.partial(convolve, feature_group_count=2)
    yield Case("convolution by constants", lambda x: jax.nn.relu(convolve(x, weights)), (holed,), 1e-5)
    yield Case("convolution in groups", grouped, (holed, weights[:, :2]), 1e-5)
    gradient = jax.grad(lambda x, weights: (grouped(x, weights) ** 2).sum(), (0, 1))
    yield Case("gradient of a convolution", gradient, (image, weights[:, :2]), 1e-4)
    whole = (image * 1e5).astype(np.int32), (weights[:, :2] * 1e5).astype(np.int32)
    yield Case("convolution of integers", grouped, whole)


def _products() -> Iterator[Case]:
    for element in ("float32", "bfloat16", "int32", "uint8", "int8", "bool", "int64"):
        yield Case(f"matmul {element}", lambda x: x @ x.T, (rows(element),), 1e-5)
    widening = functools.partial(jnp.matmul, preferred_element_type="int32")
    yield Case("matmul of bytes into int32", widening, (rows("uint8"), rows("uint8").T))
    x, square = rows("float32"), normal(4, 4)
    yield Case("matmul by constants", lambda x: jax.nn.relu(x @ normal(7, 5) + 1), (x,), 1e-5)
    yield Case("matmul of nothing", lambda x: x[:, :0] @ x[:0], (x,))
    yield Case("einsum", lambda x: [jnp.einsum("ij,ij->i", x, x), jnp.outer(x[0], x[5]), jnp.trace(x)], (x,), 1e-5)
    mask = np.tril(np.ones((1, 1, 5, 5), bool), -1)
    attend = lambda q, mask: jax.nn.dot_product_attention(q, q, q, mask=mask)  # noqa: E731
    yield Case("attention with an empty row", attend, (normal(1, 5, 2, 8), mask), 1e-5)
    by_hand = lambda q, mask: jax.nn.softmax(jnp.where(mask, q @ q.mT, -INF)) @ q  # noqa: E731
    yield Case("attention with a row of -inf", by_hand, (normal(1, 2, 5, 8), mask), 1e-5)
    yield Case("cholesky", jnp.linalg.cholesky, (np.stack([square @ square.T + np.eye(4, dtype="f4"), square]),), 1e-5)
    yield Case("solve", lambda a: [jnp.linalg.solve(a, a[0]), jnp.linalg.det(a)], (square,), 1e-4)
    solve = functools.partial(lax.linalg.triangular_solve, transpose_a=True, unit_diagonal=True)
    yield Case("triangular_solve", solve, (square, normal(3, 4)), 1e-4)


def _update(method: str, x: Any, at: Any, values: Any, **options: Any) -> Any:
    return getattr(x.at[at], method)(values, **options)


def _indexing() -> Iterator[Case]:
    x, n = rows("float32")[:4], rows("int32")[:4]
    for mode, (element, table) in itertools.product(("clip", "fill"), {"float32": x, "int32": n}.items()):
        take = functools.partial(lambda mode, x, i: (x.at[i].get(mode=mode), x.at[i, i].get(mode=mode)), mode)
        yield Case(f"gather {mode} {element}", take, (table, INDICES))
    yield Case("gather by default", lambda x, i: [x[i], x[:, i], x[i, 1:3], x[i[:, None], i]], (x, INDICES))
    yield Case("gather by unsigned indices", lambda x, i: x[i], (x, edges("uint32")))
    yield Case("gather by bytes", lambda x, i: x[i], (x, edges("int8")))
    yield Case("gather by uint64", lambda x, i: lax.dynamic_slice_in_dim(x, i[-1], 2), (x, edges("uint64")))
    yield Case("gather by constants", lambda x: x[INDICES], (x,))
    yield Case("gather after a sort", lambda x, i: jnp.sort(x)[i], (x, INDICES))
    yield Case("take_along_axis", lambda x, i: jnp.take_along_axis(x, i.reshape(4, 3), 1), (x, INDICES))
    yield Case("one_hot", lambda i: jax.nn.one_hot(i, 4), (INDICES,))
    combining = itertools.product(("float32", "int32", "uint8"), ("add", "multiply", "min", "max"))
    for element, method in [*combining, ("bool", "min"), ("bool", "max")]:
        table = rows(element)
        updates = np.resize(table[::-1], (len(INDICES), 7))
        function = functools.partial(_update, method)
        yield Case(f"scatter {method} {element}", function, (table[:4], INDICES, updates), 1e-6)
    updates = normal(len(INDICES), 7)
    yield Case("scatter subtract", functools.partial(_update, "subtract"), (x, INDICES, updates), 1e-6)
    yield Case("scatter clipped", functools.partial(_update, "add", mode="clip"), (x, INDICES, updates), 1e-6)
    yield Case("scatter set", functools.partial(_update, "set"), (x, np.array([1, -1, 4, -5], np.int32), updates[:4]))
    yield Case("scatter set repeatedly", functools.partial(_update, "set"), (x, INSIDE, updates[:6]))
    corner = lambda x, i: [x.at[i, :3].add(1), x.at[:2, i].max(0.5), x.at[i, :3].apply(jnp.negative)]  # noqa: E731
    yield Case("scatter into parts of rows", corner, (x, INDICES), 1e-6)
    yield Case("scatter apply", lambda x, i: x.at[i].apply(lambda y: y * 2 + 1), (x, INDICES))
    yield Case("scatter after a sort", lambda x, i: jnp.sort(jax.ops.segment_sum(x, i, 4)), (updates, INDICES), 1e-6)
    yield Case("segment_max", lambda x, i: jax.ops.segment_max(x, i, 6), (updates, INDICES))
    yield Case("bincount", lambda i: jnp.bincount(i, length=5), (INDICES,))
    yield Case("gradient of a gather", jax.grad(lambda x, i: x[i].sum()), (x, INDICES))
    yield Case("dynamic_slice", lambda x, i: [lax.dynamic_slice(x, (k, k), (2, 3)) for k in i[3:11:2]], (x, INDICES))
    update = lambda x, i: [lax.dynamic_update_slice(x, x[:2, :3], (k, k)) for k in i[4:11:2]]  # noqa: E731
    yield Case("dynamic_update_slice", update, (x, INDICES))
    sliced = lambda x, i: jax.vmap(lambda row, k: lax.dynamic_slice(row, (k,), (3,)))(x, i[7:11])  # noqa: E731
    yield Case("dynamic_slice in a batch", sliced, (x, INDICES))


def _shapes() -> Iterator[Case]:
    for element in ("float32", "uint8", "bool"):
        x = rows(element)
        yield Case(f"pad {element}", lambda x: lax.pad(x, x[1, 1], [(-1, 2, 1), (3, -4, 2)]), (x,))
        yield Case(f"move {element}", lambda x: [x.T, x[::-2, 5:0:-3], jnp.tile(x, 2), jnp.roll(x, 3, 1)], (x,))
    x = rows("float32")
    yield Case("pad by modes", lambda x: [jnp.pad(x, 3, mode) for mode in ("reflect", "wrap", "edge")], (x,))
    yield Case("pad nothing", lambda x: lax.pad(x[:0], 1.0, [(1, 1, 2), (0, 0, 0)]), (x,))
    yield Case("pad away", lambda x: lax.pad(x, 1.0, [(-9, 3, 0), (2, -8, 0)]), (x,))
    yield Case("empty", lambda x: [x[:0] + 1, jnp.concatenate([x[:0], x]), x[:0].reshape(7, 0)], (x,))
    yield Case("iota", lambda x: [lax.iota(t, 300) + x[0, 0].astype(t) for t in ("uint8", "bfloat16", "int32")], (x,))
    yield Case(
        "constants", lambda x: [jnp.where(x > 0, -0.0, NAN), x[0] * np.array([0.0, -0.0] * 3 + [0], np.float32)], (x,)
    )
    yield Case("resize", lambda x: jax.image.resize(x, (5, 9), "linear"), (normal(8, 7),), 1e-5)


def _control() -> Iterator[Case]:
    x = rows("float32")[1]
    switch = lambda x, i: [lax.switch(k, [jnp.abs, jnp.negative, jnp.floor], x) for k in i[1:11:3]]  # noqa: E731
    yield Case("switch", switch, (x, INDICES))
    yield Case("cond on NaN", lambda x: lax.cond(x[1] > 0, jnp.abs, jnp.negative, x), (x,))
    yield Case("select_n", lambda x, i: lax.select_n(i[:7] % 3, x, -x, x * 2), (x, INDICES))
    yield Case("loop of no steps", lambda x, i: lax.fori_loop(0, i[3], lambda _, y: y + 1, x), (x, INDICES))
    yield Case("loop that swaps", lambda x, i: lax.fori_loop(0, i[6], lambda _, y: y[::-1], (x, -x)), (x, INDICES))
    yield Case("scan backwards", lambda x: lax.scan(lambda c, y: (c + y, c), 0.0, x, reverse=True), (x,), 1e-6)
    draws: dict[str, Callable[[Any], Any]] = {
        "bits": lambda key: jax.random.bits(key, (5,), "uint8"),
        "uniform": lambda key: jax.random.uniform(key, (9,)),
        "randint": lambda key: jax.random.randint(key, (9,), -5, 2**31 - 1),
        "permutation": lambda key: jax.random.permutation(key, 9),
    }
    for name, draw in draws.items():
        yield Case(f"random {name}", draw, (np.array([7, 2**32 - 1], np.uint32),))


def _complex() -> Iterator[Case]:
    parts = combinations(np.array([0, 1, -1, 0.5, -2.5, 1e-4, 30], np.float32))
    z = (parts[0] + 1j * parts[1]).astype(np.complex64)
    names = "real imag conj neg abs sign exp log sqrt rsqrt sin cos tanh expm1 log1p jnp.angle"
    yield from _each(names, "complex64", lambda _: (z[1:],), 1e-6)
    yield from _each("add sub mul div pow eq ne", "complex64", lambda _: (z[1:], z[:0:-1] / 8), 1e-6)
    far = np.array(
        [1e30 + 1e30j, 1e-30 - 1e-30j, complex(INF, 1), complex(NAN, 1), 0, -4, complex(-4, -0.0)], np.complex64
    )
    yield Case("complex extremes", lambda z: [abs(z), jnp.sqrt(z), jnp.log(z)], (far,), 1e-30)
    grid = z.reshape(7, 7)
    yield Case("complex quotient of extremes", lambda z: [z[:2] / z[:2], z[5:] / z[4]], (far,), 1e-6)
    yield Case("complex constant", lambda x: [(x * (2 - 1j) + z[:7]).imag, x[0] * np.tile(z, 3)], (normal(7),), 1e-6)
    yield Case("complex conversions", lambda x, n: [x.astype("complex64"), n * 1j], (normal(3), INSIDE), 1e-6)
    yield Case("complex reductions", lambda z: [z.sum(0), (z / 9).prod(1), z.cumsum(1)], (grid,), 1e-4)
    yield Case("complex matmul", lambda z: z @ z.conj().T, (grid,), 1e-3)
    yield Case("complex indexing", lambda z, i: [z[i], z.at[i].add(1j), jnp.pad(z.T, 1)], (grid, INDICES), 1e-6)
    yield Case("complex sort", jnp.sort, (grid,), 1e-6)
    yield Case("complex scan", lambda z: lax.scan(lambda c, y: (c * 1j + y, c), z[0], z), (grid,), 1e-5)
    yield Case("complex cond", lambda z: lax.cond(z[0, 1].real > 0, jnp.conj, jnp.negative, z), (grid,), 1e-6)
    yield Case("fft", lambda z: [jnp.fft.fft(z), jnp.fft.ifft2(z)], (grid,), 1e-4)
    for count in (16, 15):
        yield Case(f"rfft of {count}", lambda x: [jnp.fft.rfft(x), jnp.fft.rfft2(x)], (normal(4, count),), 1e-5)
    for count in (1031, 2 * 521, 1024):  # a prime, a multiple of a large one, and a power of two
        there_and_back = lambda x: [jnp.fft.rfft(x), jnp.fft.irfft(jnp.fft.rfft(x), x.shape[1])]  # noqa: E731
        yield Case(f"rfft of {count}", there_and_back, (normal(2, count),), 1e-4)
    yield Case("irfft", lambda z: [jnp.fft.irfft(z), jnp.fft.irfft2(z, (7, 13))], (grid,), 1e-5)
    yield Case("rfft and back", lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 2), (normal(3, 64),), 1e-5)


def cases() -> list[Case]:
    groups = _floats, _integers, _conversions, _reductions, _windows, _products, _indexing, _shapes, _control, _complex
    return [case for group in groups for case in group()]
