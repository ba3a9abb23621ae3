"""Jitted functions and their exports, against JAX."""

import functools

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler.driver import provenance

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
pytestmark = pytest.mark.needs_compiler


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def same(ours, theirs):
    for at, (a, b) in enumerate(
        zip(jax.tree.leaves(jax.tree.map(np.asarray, plain(ours))), jax.tree.leaves(theirs), strict=True)
    ):
        np.testing.assert_allclose(a, b, 2e-4, 2e-5, err_msg=f"result {at}", strict=True)


def plain(results):
    return {key: plain(value) for key, value in results.items()} if isinstance(results, dict) else results


def agrees(function, *args, device="local-task", recipe="kernels"):
    path = srt.compile(jitted := jax.jit(function), device, example=args)
    record = provenance.read(path.read_bytes())
    assert (record.recipe, record.verdict) == (recipe, "match"), record
    same(srt.load(path, device)(*args), jitted(*args))
    return record.kernels


def block(params, x):
    y = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = ((y @ w).reshape(*x.shape[:2], 2, 8) for w in params["qkv"])
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3)
    y = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
    return {"y": jax.nn.gelu(y @ params["out"] + params["bias"]), "rest": (y[1:, -1] + jnp.arange(16), None)}


PARAMS = {"qkv": list(floats(3, 16, 16) / 4), "out": floats(16, 5), "bias": floats(5)}


def test_pytrees_reach_the_kernels():
    assert agrees(block, PARAMS, floats(2, 9, 16))["attention"] == 1


def test_symbolic_shapes_of_an_export_and_of_its_bytes(tmp_path):
    jitted = jax.jit(lambda x, other: block(PARAMS, x)["y"] + other[:, None, None])
    b, n = jax.export.symbolic_shape("b, n")
    exported = jax.export.export(jitted)(jax.ShapeDtypeStruct((b, n, 16), "f4"), jax.ShapeDtypeStruct((b,), "f4"))
    (path := tmp_path / "block.bin").write_bytes(exported.serialize())
    program, args = srt.load(exported), (floats(3, 7, 16), floats(3))
    for each in (program, srt.loads(exported.serialize(), shapes={"x": (3, 7, 16)})):
        same(each(args[0], other=args[1]), jitted(*args))
    with pytest.raises(srt.ArgumentError, match=r"must have 3 elements|not those of the export"):
        program(args[0], floats(1))
    assert srt.check(path).reference == "JAX"


def test_images():
    def net(weights, x):
        convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        y = jax.nn.relu(convolve(x, weights, (2, 1), "SAME") + floats(11))
        y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
        z = convolve(y, floats(2, 3, 11, 4), (1, 1), ((1, 0), (2, -1)), lhs_dilation=(2, 1))
        return lax.reduce_window(z, 0.0, lax.add, (1, 2, 3, 1), (1, 1, 2, 1), "SAME"), y.mean((1, 2))

    assert agrees(net, floats(3, 3, 3, 11), floats(2, 9, 10, 3))["convolution"] == 2


def test_indexing():
    def picks(x, i):
        return (
            (x[i], x[i[:2], :, i[1:3]], x[::-1, 1:4:2], jnp.take_along_axis(x, x.argmax(1)[:, None], 1), x.cumsum(1)),
            (x.at[i].add(1), x.at[i[0], 1:3].set(7), lax.dynamic_slice(x, (i[3], 1, i[0]), (2, 2, 3)), lax.top_k(x, 2)),
            (
                lax.dynamic_update_slice(x, x[:2, :1], (i[3], i[0], 0)),
                lax.pad(x, 1.0, [(1, -1, 2), (0, 0, 0), (0, 2, 1)]),
            ),
            ((x > 0).any(0), i // 2, i % 3, i << 2, jnp.clip(x, -1, 0.5), jnp.log1p(abs(x)), jnp.triu(x), x.argmin()),
        )

    agrees(picks, floats(4, 5, 6), np.int32([1, -1, 1, 9]))


def test_control_flow_and_random_numbers(device):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")

    def run(key, xs, n):
        last, ys = lax.scan(lambda c, x: (jnp.tanh(c @ floats(4, 4) + x), c.sum()), xs[0], xs)
        count, z = lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 1.5), (0, last))
        chosen = lax.cond(n > 2, jnp.sin, jnp.negative, z), lax.switch(n, [jnp.abs, jnp.exp, jnp.cos], z)
        a, b = jax.random.split(key)
        return ys, count, chosen, jax.random.normal(a, (5,)), jax.random.categorical(b, xs)

    agrees(
        run,
        jax.random.key(7),
        floats(6, 4),
        3,
        device=device,
        recipe="kernels",
    )


def test_linear_algebra():
    def solve(a, b):
        factor = jnp.linalg.cholesky(a @ a.T + jnp.eye(4))
        return jnp.linalg.solve(a + 9 * jnp.eye(4), b), jnp.linalg.inv(factor), jnp.linalg.det(a)

    agrees(solve, floats(4, 4), floats(4))


def test_static_and_unused_arguments():
    jitted = jax.jit(lambda x, unused, times: {"sorted": jnp.sort(x) * times}, static_argnums=2)
    program = srt.load(jitted, example=(x := floats(9), floats(2), 3))
    same(program(x, floats(2), 3), jitted(x, 0, 3))
    with pytest.raises(srt.ArgumentError, match="'times' must be 3"):
        program(x, floats(2), 4)


SAMPLE = """nn.relu float32, jnp.isnan float32, max float32, atan2 float32, div int32, shift_right_arithmetic int8,
    jnp.gcd int32,
    convert float32 to uint8, convert bool to uint16, convert through float8_e4m3fn, jnp.argmax float32,
    sort by two keys, reduce by a function, gradient of a max pool, matmul bool, gather after a sort,
    scatter max float32, scatter after a sort, div complex64, complex constant, constants of bfloat16, rfft and back,
    rfft of 1042, scatter into parts of rows, cumlogsumexp float32"""


def test_a_sample_of_the_operations_on_edge_values():
    """In a process of its own, since an index that is not guarded crashes."""
    from jax_operations import settle
    from trials.jax_table import cases

    table = {case.name: case for case in cases()}
    sample = [table[name.strip()] for name in SAMPLE.split(",")]
    verdicts = zip(sample, settle(sample, "local-task", seconds=600), strict=True)
    assert not {case.name: verdict for case, verdict in verdicts if verdict.outcome != "right"}


@pytest.mark.parametrize("platforms", [["cuda", "cpu"], ["tpu", "rocm"]])
def test_an_export_for_several_platforms_takes_the_branches_of_one(platforms):
    def function(unused, x):
        return lax.platform_dependent(x, cuda=lambda x: jnp.linalg.eigh(x.T @ x)[1][0], default=lambda x: x.sum(0))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "f4")
    exported = jax.export.export(jax.jit(function), platforms=platforms)(floats(2), spec)
    path = srt.compile(exported, "local-task", shapes={"x": (4, 3)} if "tpu" in platforms else None)
    assert (record := provenance.read(path.read_bytes())).verdict == "match", record
    same(srt.load(path, "local-task")(floats(2), x := floats(4, 3)), x.sum(0))


def test_the_shape_assertions_of_an_export_hold():
    scope = jax.export.SymbolicScope(["a >= b + 1", "b <= 8"])
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "f4") for s in ("a, b", "2*c", "a")]
    function = jax.jit(lambda x, y, unused: jnp.sort(x, 0)[: x.shape[1]] + y.reshape(-1, 2).sum())
    exported = jax.export.export(function)(*specs)
    program = srt.load(exported, "local-task", check=False)
    same(program(*(args := (floats(5, 3), floats(4), floats(5)))), function(*args))
    for a, b, c, again in [(3, 3, 4, 3), (10, 9, 4, 10), (5, 0, 4, 5), (5, 3, 5, 5), (5, 3, 0, 5), (5, 3, 4, 4)]:
        with pytest.raises(srt.ArgumentError, match=r"must have 5 elements|not those of the export"):
            program(floats(a, b), floats(c), floats(again))
    for shapes in ({"x": (3, 3)}, {"x": (3, 3), "y": (4,)}):
        with pytest.raises(srt.ArgumentError, match="cannot take"):
            srt.load(exported, shapes=shapes)


def on_symbolic_axes(function, *cases, names="b, n", dtype="f4"):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(names), dtype)
    path = srt.compile(jitted := jax.jit(function), "local-task", example=(spec,))
    record, program = provenance.read(path.read_bytes()), srt.load(path, "local-task")
    assert (record.recipe, record.verdict) == ("kernels", "match"), record
    for x in cases:
        same(program(x), jitted(x))


def test_running_reductions_and_windows_on_symbolic_axes():
    def function(x):
        count, z = x.shape[1], jnp.exp(1j * x)
        return (
            (x.cumsum(1), lax.cumsum(x, 0, reverse=True), lax.cumprod(x, 0), lax.cumlogsumexp(x * 50, 1)),
            (lax.cummax(x, 1, reverse=True), lax.cummin((x * 9).astype("int8"), 1), z.cumsum(1), z.cumprod(1)),
            lax.reduce(x / 9, 0.0, lambda a, b: a + b + a * b, [1]),
            lax.reduce_window(x, jnp.inf, lax.min, (1, 3), (1, 2), "SAME"),
            lax.reduce_window(x, 0.0, lax.add, (1, x.shape[0]), (1, 1), ((0, 0), (x.shape[0] - 1, 0))),
            (lax.top_k(x, (count + 1) // 2), jnp.argsort(x), x[jnp.array([0, 9]), : (count + 1) // 2]),
        )

    on_symbolic_axes(function, floats(1, 1), floats(3, 37))


def test_transforms_on_symbolic_axes():
    def function(x):
        spectrum = jnp.fft.rfft(x) / jnp.sqrt(x.shape[1])
        return spectrum, lax.fft(spectrum, "IRFFT", x.shape[1:])

    on_symbolic_axes(function, floats(1, 1), floats(3, 32), floats(2, 33), floats(1, 100_003))
    jitted, spec = jax.jit(jnp.fft.rfft), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4")
    same(srt.load(jitted, example=(spec,), shapes={"a": (6,)})(floats(6)), jitted(floats(6)))


def test_what_has_no_translation_is_refused_by_name():
    with pytest.raises(srt.CompileError, match=r"needs rng_bit_generator, which is not supported.\nCompute that step"):
        srt.load(jax.jit(lambda key: jax.random.bits(key, (4,))), example=(jax.random.key(0, impl="rbg"),))


def test_library_routines_are_refused_by_name():
    with pytest.raises(srt.CompileError, match=r"needs 'eigh', which is not supported.\nCompute that step"):
        srt.load(jax.jit(jnp.linalg.eigh), example=(floats(3, 3),))
    solve, args = jax.jit(jnp.linalg.solve), (floats(3, 3), floats(3))
    for load in (lambda: srt.load(jax.export.export(solve)(*args)), lambda: srt.loads(solve.lower(*args).as_text())):
        with pytest.raises(srt.CompileError, match=r"'lapack_sgetrf_ffi'.*\n.*jitted function itself, with example="):
            load()


def test_the_module_of_an_export_loads_as_mlir():
    exported = jax.export.export(jax.jit(lambda x: jnp.tanh(x) * 2))(x := floats(3, 4))
    same(srt.loads(exported.mlir_module_serialized)(x), exported.call(x))
