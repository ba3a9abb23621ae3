"""The counts that come from running on the stand-in for CUDA. A count of a wrong result is an error."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from standins.counting import Launch, counting
from trials.comparing import Array
from trials.reference import reference_session

import shortrt as srt
from counts.figures import Figure

from benchmarks import floors
from benchmarks.subjects import Subject, subject

SIDE = 1024
HEADS, LENGTH, HEAD_WIDTH = 2, 2048, 64
# For the root of the mean square of the errors, over that of the values.
_TOLERANCES = {None: 1e-3, "bf16": 0.1}
_ATTENTION = """(float[b, h, n, 64] q, float[b, h, m, 64] k, float[b, h, m, 64] v) => (float[b, h, n, 64] y) {
    turned = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, turned)
    scaled = Mul(scores, scale)
    shares = Softmax<axis = -1>(scaled)
    y = MatMul(shares, v)
}"""


class WrongResult(Exception):
    pass


def _launches(model: Path | bytes, feed: Mapping[str, Array], precision: Literal["bf16"] | None = None) -> list[Launch]:
    """Those of one call. What a program does as it loads is left out."""
    session = reference_session(model if isinstance(model, bytes) else str(model))
    inputs = {each.name: feed[each.name] for each in session.get_inputs()}
    wanted = session.run(None, inputs)
    if isinstance(model, bytes):
        program = srt.loads(model, "cuda", check=False, precision=precision)
    else:
        program = srt.load(model, "cuda", check=False, precision=precision)
    with program:
        srt.device("cuda").synchronize()
        with counting() as launches:
            returned = program(*inputs.values())
            results = [np.asarray(each) for each in (returned if isinstance(returned, tuple) else [returned])]
    for ours, theirs in zip(results, wanted, strict=True):
        if theirs.dtype.kind != "f":  # such as the place of a maximum, which rounding can move
            continue
        if not np.linalg.norm(ours - theirs) <= _TOLERANCES[precision] * np.linalg.norm(theirs):
            raise WrongResult(f"a result of shape {list(theirs.shape)} is not ONNX Runtime's, for {list(inputs)}")
    return launches


def _model(graph: str, **constants: Array) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return bytes(model.SerializeToString())


def _floats(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def products() -> Iterator[Figure]:
    """The naive kernel loads two floats for each multiply-add."""
    x, w = _floats(2, SIDE, SIDE)
    square = f"float[{SIDE}, {SIDE}]"
    models = {
        "fixed sizes": _model(f"({square} x, {square} w) => ({square} y) {{ y = MatMul(x, w) }}"),
        "dynamic rows": _model(f"(float[m, {SIDE}] x) => (float[m, {SIDE}] y) {{ y = MatMul(x, w) }}", w=w),
        "dynamic sizes": _model("(float[m, k] x, float[k, n] w) => (float[m, n] y) { y = MatMul(x, w) }"),
    }
    for sizes, model in models.items():
        loaded = sum((Counter(each.loaded) for each in _launches(model, {"x": x, "w": w})), Counter[int]())
        name, total = f"A {SIDE}³ product with {sizes}", loaded.total()
        yield Figure(f"{name}: naive bytes over loaded bytes", 8 * SIDE**3 / total, "≥", 64, f"{total:,} bytes")
        yield Figure(f"{name}: % of them in 16-byte loads", 100 * loaded[16] / total, "≥", 99)


def attention() -> Iterator[Figure]:
    """No type would hold a score in less than a byte."""
    feed = dict(zip("qkv", _floats(3, 1, HEADS, LENGTH, HEAD_WIDTH), strict=True))
    stored = sum(each.stored for each in _launches(_model(_ATTENTION, scale=np.array(HEAD_WIDTH**-0.5, "f4")), feed))
    scores = HEADS * LENGTH**2
    remark = f"the result alone is {feed['q'].nbytes / scores:g}"
    yield Figure(f"Attention over {LENGTH} positions: bytes stored for each score", stored / scores, "<", 1, remark)


def layer() -> Iterator[Figure]:
    """Rounding down drops the few dispatches that all layers share, such as those of the mask."""
    model = subject("encoder_layer")
    layers, count = model.architecture.usual.options["layers"], len(_launches(model.model, model.feed))
    yield Figure("Dispatches for a transformer layer", count // layers, "≤", 8, f"{count} for {layers} layers")


def matrix_share(models: Sequence[Subject]) -> Iterator[Figure]:
    """It errs low. Every multiplication of floats outside `mma` counts against it, even one in an activation.

    Those in `mma` count only up to the number that the ONNX file has, so that padding cannot raise the share.
    """
    inside, outside = Counter[str](), Counter[str]()
    for model in models:
        name, launches = model.architecture.name, _launches(model.model, model.feed, "bf16")
        inside[name] = min(sum(each.mma for each in launches), floors.operations(model.model, model.feed) // 2)
        outside[name] = sum(each.fma + each.mul for each in launches)
    share = 100 * inside.total() / max(inside.total() + outside.total(), 1)
    worst = (f"{name} ({100 * inside[name] / (inside[name] + n):.1f}%)" for name, n in (+outside).most_common(3))
    remark = f"most of the others are in {', '.join(worst)}"
    yield Figure("% of multiply-adds in matrix instructions, under bf16", share, "≥", 95, remark)
