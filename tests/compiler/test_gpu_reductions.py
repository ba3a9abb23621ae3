"""A reduction and what is fused after it, over any axes, against NumPy. One module holds many cases."""

import numpy as np
import pytest

import shortrt as srt

KINDS = ("centre", "softmax", "both", "turned", "two", "variance")
# (kind, shape, the reduced axes, the dynamic axes)
FOUND_WRONG = [
    ("centre", (2, 2, 5, 9), (1,), ()),  # threads that do not wait for each other
    ("centre", (5, 33, 1, 17), (0, 2), ()),
    ("turned", (3, 45), (0,), ()),
    ("turned", (9, 5, 45), (1,), ()),
    ("turned", (6, 17, 7, 3), (3,), ()),
    ("two", (16, 24), (0,), ()),  # subgroups that take the wrong axis
    ("centre", (16, 33, 128), (0,), ()),
    ("softmax", (45, 8, 4, 12), (0,), ()),  # a sum that is cut between workgroups
    ("turned", (7, 9, 12), (0, 1), (0, 2)),  # code that does not compile
    ("centre", (100, 1, 64), (0, 2), (0, 1)),
    ("two", (3, 8, 9, 100, 4), (0, 3, 4), (0,)),
]


def random_cases(seed, count):
    rng, sizes = np.random.default_rng(seed), [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 32, 33, 45, 64, 100, 128]
    while count:
        shape = tuple(int(size) for size in rng.choice(sizes, rng.integers(2, 6)))
        if np.prod(shape) < 200_000:
            kind, count = KINDS[count % len(KINDS)], count - 1
            axes = rng.choice(len(shape), 1 if kind == "softmax" else rng.integers(1, len(shape)), replace=False)
            dynamic = np.flatnonzero(rng.random(len(shape)) < rng.choice([0, 0, 0.5]))
            yield kind, shape, tuple(sorted(axes.tolist())), tuple(dynamic.tolist())


def function(name, kind, shape, axes, dynamic):
    every = list(range(len(shape)))
    kept = [axis for axis in every if axis not in axes]
    kept, order = (kept[::-1], every[::-1]) if kind == "turned" else (kept, every)
    lines = [f"%c{at} = arith.constant {at} : index\n" for at in dynamic]

    def tensor(dims):
        return f"tensor<{''.join('?x' if at in dynamic else f'{shape[at]}x' for at in dims)}f32>"

    def empty(dims):
        return f"tensor.empty({', '.join(f'%n{at}' for at in dims if at in dynamic)}) : {tensor(dims)}"

    def generic(result, operands, dims, body):
        loops = ", ".join(f"d{at}" for at in every)
        maps = [
            f"affine_map<({loops}) -> ({', '.join(f'd{at}' for at in each)})>" for each in (*operands.values(), dims)
        ]
        kinds = ", ".join('"parallel"' if at in dims else '"reduction"' for at in every)
        lines.append(f"""%{result}_empty = {empty(dims)}
            %{result}_zero = linalg.fill ins(%zero : f32) outs(%{result}_empty : {tensor(dims)}) -> {tensor(dims)}
            %{result} = linalg.generic {{indexing_maps = [{", ".join(maps)}], iterator_types = [{kinds}]}}
                ins({", ".join(f"%{each}" for each in operands)} : {", ".join(map(tensor, operands.values()))})
                outs(%{result}_zero : {tensor(dims)}) {{
            ^bb0({"".join(f"%{letter}: f32, " for letter in "abc"[: len(operands)])}%out: f32):
              {body}
              linalg.yield %r : f32
            }} -> {tensor(dims)}""")

    lines += [f"%n{at} = tensor.dim %x, %c{at} : {tensor(every)}" for at in dynamic]
    lines.append("%zero = arith.constant 0.0 : f32")
    subtract = "%r = arith.subf %a, %b : f32"
    if kind == "softmax":
        both = f"ins(%x : {tensor(every)}) outs(%empty : {tensor(every)})"
        lines.append(f"%empty = {empty(every)}\n%y = linalg.softmax dimension({axes[0]}) {both} -> {tensor(every)}")
    else:
        generic("sum", {"x": every}, kept, "%r = arith.addf %a, %out : f32")
        if kind == "two":
            generic("other", {"x": every}, kept, "%r = arith.maximumf %a, %out : f32")
        if kind == "variance":
            distance = "%d = arith.subf %a, %b : f32\n%e = math.absf %d : f32\n%r = arith.addf %e, %out : f32"
            generic("other", {"x": every, "sum": kept}, kept, distance)
        if kind in ("two", "variance"):
            body = "%d = arith.subf %a, %b : f32\n%r = arith.mulf %d, %c : f32"
            generic("y", {"x": every, "sum": kept, "other": kept}, order, body)
        else:
            generic("y", {"x": every, "sum": kept}, order, subtract)
    results = {"%y": tensor(order)} | ({"%sum": tensor(kept)} if kind == "both" else {})
    types, body = ", ".join(results.values()), "\n".join(lines)
    return (
        f"func.func @{name}(%x: {tensor(every)}) -> ({types}) {{\n{body}\nreturn {', '.join(results)} : {types}\n}}\n"
    )


def oracle(kind, x, axes):
    if kind == "softmax":
        return [np.exp(x) / np.exp(x).sum(axes, keepdims=True)]
    y = x - x.sum(axes, keepdims=True)
    if kind in ("two", "variance"):
        y = y * (x.max(axes, keepdims=True, initial=0) if kind == "two" else abs(y).sum(axes, keepdims=True))
    return [y.T] if kind == "turned" else [y, x.sum(axes)] if kind == "both" else [y]


def wrong_cases(cases, device):
    program = srt.loads("".join(function(f"f{at}", *case) for at, case in enumerate(cases)), device)
    wrong = []
    for at, (kind, shape, axes, dynamic) in enumerate(cases):
        x = np.random.default_rng(at).integers(-4, 5, shape).astype(np.float32)
        results = program[f"f{at}"](x)
        pairs = zip(results if kind == "both" else [results], oracle(kind, x.astype(float), axes), strict=True)
        if not all(np.allclose(got.numpy(), expected, rtol=1e-3, atol=1e-6) for got, expected in pairs):
            wrong.append((kind, shape, axes, dynamic))
    return wrong


def test_from_mlir(gpu):
    assert wrong_cases([*FOUND_WRONG, *random_cases(0, 18)], gpu) == []


def test_a_long_axis_does_not_hang_the_compiler(gpu, run_on):
    cases = [("both", (128, 5, 17, 3, 2), (0, 2, 4), ()), ("softmax", (64, 5001), (1,), ())]
    cases += [("centre", (3001, 64), (0,), ()), ("variance", (64, 3001), (1,), ())]
    run_on(f"import runpy; assert runpy.run_path({__file__!r})['wrong_cases']({cases}, device) == []")


WIDENED = """
func.func @product(%x: tensor<32x2048xi8>, %w: tensor<2048x32xf32>) -> tensor<32x32xf32> {
  %half = arith.constant dense<0.5> : tensor<32x2048xf32>
  %wide = arith.sitofp %x : tensor<32x2048xi8> to tensor<32x2048xf32>
  %scaled = arith.mulf %wide, %half : tensor<32x2048xf32>
  %zeros = arith.constant dense<0.0> : tensor<32x32xf32>
  %r = linalg.matmul ins(%scaled, %w : tensor<32x2048xf32>, tensor<2048x32xf32>) outs(%zeros : tensor<32x32xf32>)
      -> tensor<32x32xf32>
  return %r : tensor<32x32xf32>
}
func.func @sums(%x: tensor<3001x64xf16>) -> tensor<64xf32> {
  %wide = arith.extf %x : tensor<3001x64xf16> to tensor<3001x64xf32>
  %zeros = arith.constant dense<0.0> : tensor<64xf32>
  %r = linalg.reduce { arith.addf } ins(%wide : tensor<3001x64xf32>) outs(%zeros : tensor<64xf32>) dimensions = [0]
  return %r : tensor<64xf32>
}
"""


def test_a_widened_operand_does_not_hang_the_compiler(gpu, run_on):
    run_on(f"""
        program, rng = srt.loads({WIDENED!r}, device), np.random.default_rng(0)
        x, w, y = (rng.integers(-9, 9, shape, np.int8) for shape in ((32, 2048), (2048, 32), (3001, 64)))
        assert (program.product(x, w.astype(np.float32)).numpy() == x / 2 @ w).all()
        assert (program.sums(y.astype(np.float16)).numpy() == y.sum(0)).all()
    """)


@pytest.mark.needs_compiler
@pytest.mark.parametrize(("shape", "stated"), [((2, 2, 5, 9), "2, 2, 5, 9"), ((3, 7, 45, 4), "n, 7, h, 4")])
def test_from_onnx(gpu, shape, stated):
    import onnxruntime
    from onnx import parser

    nodes = [f"{op}<axis = {axis}>(x)" for op in ("Softmax", "LogSoftmax") for axis in (0, 1, 2)]
    nodes += ["LpNormalization<axis = 1>(x)", "InstanceNormalization(x, scale, scale)", "Sub(x, mean)", "Div(x, most)"]
    scale = ", ".join(map(str, np.linspace(1, 2, shape[1])))
    model = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[{stated}] x) => ({", ".join(f"float[{stated}] y{at}" for at in range(len(nodes)))})
        <float[{shape[1]}] scale = {{{scale}}}> {{
            mean = ReduceMean<axes = [0, 2]>(x)
            most = ReduceMax<axes = [1]>(x)
            {" ".join(f"y{at} = {node}" for at, node in enumerate(nodes))}
        }}""").SerializeToString()
    x = np.random.default_rng(0).uniform(0.5, 4, shape).astype(np.float32)
    expected = onnxruntime.InferenceSession(model).run(None, {"x": x})
    for node, got, wanted in zip(nodes, srt.loads(model, gpu)(x), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-4, atol=1e-4, err_msg=node)
