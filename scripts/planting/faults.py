"""Each fault is one piece of shortrt's text, replaced. Many show only for some sizes or some values."""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    model: str
    old: str
    new: str


_OPERATORS = "compiler/graph/operators"

BY_FILE: dict[str, list[Fault]] = {
    "kernels/layers/panels.py": [
        Fault("an unrolled step repeats", "dense", "step(i + j)", "step(i)"),
        Fault(
            "a product drops its last terms", "dense", "k.range(unrolled, depth, carry", "k.range(depth, depth, carry"
        ),
        Fault("a product is wrong beside a random output", "beside noise", "(row + i * stride).read()", "row.read()"),
    ],
    "kernels/layers/product.py": [
        Fault(
            "later blocks of rows start early",
            "wide dense",
            "(block * height + down) * tile",
            "(block * (height - 1) + down) * tile",
        ),
        Fault(
            "the last row of a tile repeats its neighbour",
            "dense",
            "k.at_most(top + r, rows - 1) for r in range(tile)]",
            "k.at_most(top + min(r, tile - 2), rows - 1) for r in range(tile)]",
        ),
    ],
    "kernels/layers/matrices.py": [
        Fault("later panels of a matrix repeat the first", "matrices", "depth * columns + start)", "depth * columns)"),
        Fault(
            "each matrix of a batch meets the first",
            "matrices",
            "starts[1] * depth * columns +",
            "starts[1] * 0 * columns +",
        ),
    ],
    "kernels/arithmetic/exponentials.py": [
        Fault("an exponential wraps for large inputs", "sigmoid", "at_least(x, -bias * _LN2)", "at_least(x, -188.0)"),
        Fault("an exponential has too few terms", "sigmoid", "k.fma(_EXP_TAIL(r), r, 1)", "k.fma(0.5, r, 1)"),
    ],
    "kernels/arithmetic/activations.py": [
        Fault("GELU's fit is used beyond its range", "gelu", "near = k.at_most(x, _TAIL)", "near = x"),
        Fault("HardSwish has HardSigmoid's slope", "hard swish", "x, 1 / 6)", "x, 0.2)"),
        Fault(
            "Softplus stops at 20", "softplus", "return relu(x) + log1p", "return x.code.at_most(relu(x), 20) + log1p"
        ),
        Fault("ReLU stops at 6", "dense", "x.code.at_least(x, 0)", "x.code.at_most(x.code.at_least(x, 0), 6)"),
    ],
    "kernels/arithmetic/logarithms.py": [
        Fault("Asinh loses its sign", "asinh", "square + 1) + 1)), x)", "square + 1) + 1)), size)"),
    ],
    "kernels/arithmetic/angles.py": [
        Fault("whole turns are taken off coarsely", "sine", "pieces(PI / 2, half, 4)", "[1.5707]"),
    ],
    "kernels/arithmetic/integers.py": [
        Fault("a remainder has the dividend's sign", "remainder", "if fmod or not self._is_signed:", "if True:"),
    ],
    "kernels/primitives/reductions.py": [
        Fault(
            "lanes past the end join a sum",
            "softmax",
            "if inner.mask is not None and inner.mask is not",
            "if False and inner.mask is not",
        ),
        Fault(
            "each block of a long sum replaces the last",
            "column sums",
            "total[0] += arithmetic",
            "total[0] = arithmetic",
        ),
    ],
    "kernels/primitives/scans.py": [
        Fault("a running sum forgets earlier vectors", "running sum", "total[0] = pair(total[0], x[", "total[0] = (x["),
    ],
    "kernels/primitives/accesses.py": [
        Fault("the back half of a strided vector is shifted", "steps", "else at + stride - 1 for", "else at for"),
    ],
    "kernels/cpu/sorts.py": [
        Fault("a displaced key is lost", "top", "best[at - 2], new) if slot else new", "new, new) if slot else new"),
    ],
    "compiler/backend/elements.py": [
        Fault("a negative index is the first", "embedding", 'apply("Add", index, length), index)', "zero, index)"),
    ],
    "compiler/backend/tracing.py": [
        Fault(
            "the parts of a concatenation all start at 0", "concatenation", "positions.shifted(at, -start) if", "at if"
        ),
        Fault(
            "a transposition is inverted", "transposition", "place.axes[order.index(axis)]", "place.axes[order[axis]]"
        ),
    ],
    "compiler/backend/arena.py": [
        Fault(
            "a result overlaps what its kernel reads",
            "layers",
            "(firsts <= storage.last) & (lasts >= storage.first)",
            "(firsts < storage.last) & (lasts > storage.first)",
        ),
    ],
    "compiler/backend/memory.py": [
        Fault(
            "a scatter overwrites what is still needed",
            "kept scatter",
            "if is_needed or not is_ours:",
            "if not is_ours:",
        ),
    ],
    "kernels/layers/epilogue.py": [
        Fault(
            "every bias is the first",
            "dense",
            "(pointer + column).load(count) for name",
            "pointer.load(count) for name",
        ),
    ],
    "kernels/layers/attention/many.py": [
        Fault(
            "earlier blocks of keys are not rescaled",
            "attention",
            "place.load(), rescale[i % _VECTORS],",
            "place.load(), k.lift(1),",
        ),
        Fault(
            "later blocks of keys read the first values",
            "attention",
            "first_value + first * value.strides[-2]",
            "first_value",
        ),
        Fault(
            "later blocks of queries repeat the first",
            "attention",
            "k.at_most(top * block + (v * lanes + i), queries - 1)",
            "k.at_most(top * 0 + (v * lanes + i), queries - 1)",
        ),
        Fault(
            "a row with every key masked gives NaN",
            "attention",
            "zeros.result(k, slot(sums, feature + i, v).load() * inverse, total)",
            "slot(sums, feature + i, v).load() * inverse",
        ),
        Fault(
            "a softmax does not subtract its maximum",
            "attention",
            "highest[v] = k.at_least(highest[v], score)",
            "highest[v] = k.lift(20)",
        ),
    ],
    "kernels/layers/attention/masks.py": [
        Fault("every sequence gets the first mask", "attention", "= mask.matrix(batch) +", "= mask.pointer +"),
    ],
    "kernels/layers/attention/few.py": [
        Fault(
            "keys past the end are attended to",
            "one query",
            "k.first_lanes(keys - start)",
            "k.first_lanes(keys - start + 1)",
        ),
        Fault("earlier keys do not fade", "one query", "total * fade + weights[i]", "total + weights[i]"),
    ],
    "kernels/layers/normalization.py": [
        Fault("a norm has no epsilon", "layer norm", "(values - center)) + epsilon)", "(values - center)))"),
        Fault(
            "a variance divides by one too few",
            "layer norm",
            "width % k.lanes, k.number(width)",
            "width % k.lanes, k.number(width - 1)",
        ),
        Fault(
            "runs of pixels are averaged without their means",
            "instance norm",
            "squares + (mean - center) * (mean - center) * length",
            "squares",
        ),
    ],
    "kernels/layers/window.py": [
        Fault("a maximum is padded with zeros", "max pool", "fill=-math.inf if weights is None else fill", "fill=fill"),
    ],
    "kernels/layers/image.py": [
        Fault("a dilation is ignored", "convolution", "offset * size + step * dilation", "offset * size + step"),
        Fault("padding reads the next row", "convolution", 'k.compare("ult", start', 'k.compare("ule", start'),
    ],
    "kernels/layers/recurrent.py": [
        Fault("two gates are swapped", "lstm", "enters, leaves, stays = ", "enters, stays, leaves = "),
        Fault(
            "the final state is stale for an even length", "lstm", "(steps - step + age) % 2", "(1 + step + age) % 2"
        ),
    ],
    "compiler/graph/recognition/attention.py": [
        Fault("the queries' scale is lost", "attention", "query_scale * key_scale", "key_scale"),
    ],
    "compiler/graph/recognition/products.py": [
        Fault("Gemm's beta is ignored", "gemm", 'options.get("beta", 1)', "1"),
    ],
    f"{_OPERATORS}/pools.py": [
        Fault("SAME_LOWER pads as SAME_UPPER", "same convolution", 'int(mode == "SAME_LOWER")', "0"),
    ],
    f"{_OPERATORS}/resizing.py": [
        Fault(
            "a resize to one pixel takes the middle",
            "resize",
            'if mode == "pytorch_half_pixel" else place',
            "if False else place",
        ),
        Fault("a tie between neighbours goes up", "nearest", '("Ceil", -0.5))', '("Floor", 0.5))'),
    ],
    f"{_OPERATORS}/indices.py": [
        Fault("a scatter loses its reduction", "scatter", "places, operator, is_checked)", 'places, "", is_checked)'),
    ],
    f"{_OPERATORS}/quantization.py": [
        Fault("quantising rounds down", "quantised", 'y = graph.add("Round", y)', 'y = graph.add("Floor", y)'),
        Fault("quantising saturates one step early", "quantised", "int(limits.max))", "int(limits.max) - 1)"),
        Fault(
            "dynamic levels are one off",
            "dynamic quantisation",
            'add("Round", x / scale) + zero',
            'add("Ceil", x / scale) + zero',
        ),
    ],
    f"{_OPERATORS}/reductions.py": [
        Fault(
            "a float16 mean is 3% too large",
            "half sum",
            "        x = wide(graph, x)\n",
            "        x = wide(graph, x) * 1.03\n",
        ),
    ],
    f"{_OPERATORS}/lowering.py": [
        Fault("a sum of exponentials overflows", "log sum", '"IsInf", top), 0, top)', '"IsInf", top), 0, top * 0)'),
    ],
    f"{_OPERATORS}/padding.py": [
        Fault(
            "a reflection repeats the edge",
            "reflection",
            "sizes.least(place, period - place)",
            "sizes.least(sizes.least(place, period - place + 1), size - 1)",
        ),
    ],
    f"{_OPERATORS}/ordering.py": [
        Fault("an exclusive sum is inclusive", "running sum", 'if options.get("exclusive"):', "if False:"),
        Fault("the first of equal maxima is taken", "last maximum", 'options.get("select_last_index")', "False"),
        Fault("a zero counts as not zero", "nonzero", 'graph.add("Equal", x, 0))', 'graph.add("Equal", x, 1e9))'),
    ],
    f"{_OPERATORS}/shaping.py": [
        Fault("a slice ignores its step", "steps", "starts[axis] + i * strides[axis]", "starts[axis] + i"),
    ],
}
