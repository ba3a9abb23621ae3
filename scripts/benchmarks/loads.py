"""The zoo's first loads and working memory. Each load has a new process, and its time includes the check.

With `--baseline`, the first loads take turns with those of another checkout.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path

import onnx
from architectures.catalogue import ARCHITECTURES

from shortrt.compiler.backend.library import Batch

from benchmarks.checkouts import HERE, Work, empty_folder, loaded
from benchmarks.harness import Row, peak_mib, settings
from benchmarks.operations.definition import Case, Dynamic, floats, weights
from benchmarks.peers import ONNX_RUNTIME
from benchmarks.subjects import subject

# As shares of the baseline's first load.
_MEDIAN, _OTHER_WEIGHTS, _TARGETS = 0.35, 0.25, {"qwen3": 0.15}
_SECONDS = 8  # the most for the median without a baseline
_FEW_LAYERS = 6
# One layer of an encoder. The sign # stands for its number, and @ for the next one.
_LAYER = """n# = LayerNormalization(x#, gain#) q# = MatMul(n#, query#) k# = MatMul(n#, key#) v# = MatMul(n#, value#)
    t# = Transpose<perm = [0, 2, 1]>(k#) s# = MatMul(q#, t#) p# = Softmax(s#) a# = MatMul(p#, v#) r# = Add(x#, a#)
    u# = MatMul(r#, up#) g# = Gelu(u#) d# = MatMul(g#, down#) x@ = Add(r#, d#) """


def _first_load(work: Work, checkout: Path) -> float:
    with empty_folder() as cache, loaded(work, checkout, cache) as side:
        return side.load_seconds


def _with_other_weights(work: Work, folder: Path) -> Work:
    model = onnx.load(work.model)
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype.kind == "f" and array.size > 1:  # a single number, such as an exponent, is architecture
            tensor.CopyFrom(onnx.numpy_helper.from_array(array * array.dtype.type(0.99), tensor.name))
    is_split = any(work.model.parent.glob("*.data"))
    onnx.save(model, path := folder / "model.onnx", save_as_external_data=is_split)
    return work._replace(model=path)


def _kernels_in(cache: Path) -> int:
    return sum(len(Batch.from_bytes(path.read_bytes()).names) for path in cache.rglob("*.kernels"))


def _peak(work: Work, cache: Path, engine: str) -> float:
    """Of a process that loads the model, from a filled cache, and calls it once."""
    with work.command(HERE, cache, engine=engine) as command:
        return peak_mib(command)


def _model(name: str, work: Work) -> Iterator[Row]:
    """The first row is that of the first load."""
    before = _first_load(work, settings.baseline) if settings.baseline else None
    with empty_folder() as cache:
        with loaded(work, HERE, cache) as side:
            first, faults = side.load_seconds, side.page_faults()
        kernels = _kernels_in(cache)
        with empty_folder() as folder, loaded(_with_other_weights(work, folder), HERE, cache) as side:
            second = side.load_seconds
        compiled = _kernels_in(cache) - kernels
        ours, theirs = _peak(work, cache, "shortrt"), _peak(work, cache, "onnxruntime")
    if before:
        yield Row(f"{name}, first load", first, "the baseline", before, target=_TARGETS.get(name))
        yield Row(f"{name}, other weights", second, "the baseline's first load", before, target=_OTHER_WEIGHTS)
    else:
        yield Row(f"{name}, first load", first)
        yield Row(f"{name}, other weights", second, "its first load", first)
    yield Row(f"{name}, kernels compiled for other weights", compiled, unit="kernels", target=0)
    yield Row(f"{name}, page faults in a warm call", faults, unit="faults", target=0)
    yield Row(f"{name}, peak memory", ours, ONNX_RUNTIME, theirs, unit="MiB", target=1)


def _encoder_load(layers: int) -> float:
    nodes = [_LAYER.replace("#", str(at)).replace("@", str(at + 1)) for at in range(layers)]
    shapes = {"gain": [64], "query": [64, 64], "key": [64, 64], "value": [64, 64], "up": [64, 256], "down": [256, 64]}
    stored = {f"{name}{at}": weights(*shape) for at in range(layers) for name, shape in shapes.items()}
    case = Case(
        "encoder", f"{''.join(nodes)} y = Identity(x{layers})", opset=20, x0=floats(1, Dynamic(32), 64), **stored
    )
    with empty_folder() as folder:
        onnx.save(case.model(), path := folder / "model.onnx")
        return _first_load(Work(path, case.feed()), HERE)


def run() -> Iterator[Row]:
    scores = []
    for name in settings.models or ARCHITECTURES:
        _, _, model, feed = subject(name, settings.sizes[0])
        rows = list(_model(name, Work(model, feed)))
        scores.append(rows[0].score)
        yield from rows
    label, median = f"{len(scores)} models, median first load", statistics.median(scores)
    yield Row(label, median, unit="×", target=_MEDIAN) if settings.baseline else Row(label, median, target=_SECONDS)
    few, many = _encoder_load(_FEW_LAYERS), _encoder_load(10 * _FEW_LAYERS)
    yield Row(f"an encoder of {10 * _FEW_LAYERS} layers, first load", many, f"{_FEW_LAYERS} layers", few, target=10)
