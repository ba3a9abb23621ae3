"""The cost of a call, on an add of two float32[8], always waiting for the result."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import iree.runtime as ireert
import numpy as np

import shortrt as srt
from shortrt.compiler import build, resolve_target

from benchmarks.harness import Row, devices, interleave

ADD = Path(__file__).resolve().parents[2] / "programs" / "add.mlir"
DYNAMIC = ADD.read_text().replace("<8x", "<?x")
CHAIN = 32
# Targets for: NumPy in and out, device arrays, 32 direct calls, one command, against ONNX Runtime.
TARGETS: dict[str, tuple[float | None, ...]] = {
    "local-sync": (0.7, 1.0, 1.0, 0.35, 1.0),
    "local-task": (0.9, 1.0, 0.7, 0.5, None),
}


class Peer:
    """`iree.runtime` at its fastest: the plain calling model, a looked-up function, no copy of the result."""

    def __init__(self, device: srt.Device, vmfb: Path) -> None:
        self.device = ireert.get_device(device.uri)
        self.instance = instance = ireert.VmInstance()
        self.module = ireert.VmModule.copy_buffer(instance, vmfb.read_bytes())
        self.context = ireert.VmContext(instance, [ireert.create_hal_module(instance, self.device), self.module])
        self.function = self.module.lookup_function("add")
        self.add = ireert.FunctionInvoker(self.context, self.device, self.function)

    def bare(self, x: Any) -> Callable[[], object]:
        inputs = ireert.VmVariantList(2)
        inputs.push_ref(x._buffer_view)
        inputs.push_ref(x._buffer_view)
        return lambda: self.context.invoke(self.function, inputs, ireert.VmVariantList(1))


def onnx_session() -> Any:
    import onnxruntime
    from onnx import parser

    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> add (float[8] a, float[8] b) => (float[8] c) { c = Add(a, b) }'
    )
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def chain(add: Callable[..., Any], x: Any, length: int = CHAIN) -> Any:
    total = x
    for _ in range(length):
        total = add(total, x)
    return total


def compiled_elsewhere(device: srt.Device) -> srt.Program:
    """What iree-compile makes of the program: shortrt knows nothing of its effects."""
    from iree.compiler import compile_file

    return srt.loads(compile_file(str(ADD), extra_args=list(resolve_target(device).flags)), device)


def compare(device: srt.Device) -> Iterator[Row]:
    unfenced = resolve_target(device)._replace(fenced=False)
    add, peer = srt.load(ADD, device).add, Peer(device, build(ADD, unfenced))
    host = np.arange(8, dtype=np.float32)
    ours, theirs = srt.asarray(host, device=device), ireert.asdevicearray(peer.device, host)
    command = srt.record(lambda x: chain(add, x), ours)
    np.testing.assert_array_equal(command(ours).numpy(), host * (CHAIN + 1))
    targets = TARGETS.get(device.uri, (None,) * 5)
    calls = 400 if device.uri.startswith("local") else 20

    def row(name: str, mine: Any, other: Any, target: float | None, inner: int, who: str = "iree.runtime") -> Row:
        a, b = interleave(mine, other, rounds=21, inner=inner)
        return Row(f"{device.uri}: {name}", a, who, b, target=target)

    def peer_numpy() -> object:
        return peer.add(host, host).to_host()

    try:
        peer_numpy()
    except (RuntimeError, ValueError):  # its to_host() fails on Vulkan
        yield Row(f"{device.uri}: NumPy in, NumPy out", interleave(lambda: add(host, host).numpy(), inner=calls)[0])
    else:
        yield row("NumPy in, NumPy out", lambda: add(host, host).numpy(), peer_numpy, targets[0], calls)
    yield row("device arrays", lambda: add(ours, ours).wait(), lambda: peer.add(theirs, theirs), targets[1], calls)
    for name, mine, target in (
        (f"{CHAIN} dependent calls", lambda: chain(add, ours).wait(), targets[2]),
        (f"{CHAIN} dependent calls as a Command", lambda: command(ours).wait(), targets[3]),
    ):
        yield row(name, mine, lambda: chain(peer.add, theirs), target, calls // 20)
    if find_spec("onnx") and find_spec("onnxruntime"):
        run_onnx = partial(onnx_session().run, None, {"a": host, "b": host})
        yield row("NumPy in, NumPy out", lambda: add(host, host).numpy(), run_onnx, targets[4], calls, "ONNX Runtime")
    dynamic, dynamic_peer = srt.loads(DYNAMIC, device).add, Peer(device, build(DYNAMIC, unfenced))
    for name, length, inner in (("dynamic shape", 1, calls), (f"dynamic shape, {CHAIN} calls", CHAIN, calls // 20)):
        ours_dynamic = partial(lambda n: chain(dynamic, ours, n).wait(), length)
        yield row(
            name,
            ours_dynamic,
            partial(chain, dynamic_peer.add, theirs, length),
            1 if device.uri.startswith("local") else None,
            inner,
        )
    if find_spec("iree.compiler"):
        foreign = compiled_elsewhere(device).add
        name = "a .vmfb from iree-compile"
        yield row(name, lambda: foreign(ours, ours).wait(), lambda: peer.add(theirs, theirs), None, calls)
    yield Row(f"{device.uri}: bare VmContext.invoke", interleave(peer.bare(theirs), inner=calls)[0])


def scaling(device: srt.Device) -> Row:
    add, x = srt.load(ADD, device).add, srt.zeros(8, np.float32, device=device)
    short, long = (srt.record(partial(chain, add, length=length), x) for length in (CHAIN, 100 * CHAIN))
    once, hundred = interleave(lambda: long(x).wait(), lambda: [short(x).wait() for _ in range(100)], rounds=7)
    return Row(f"{device.uri}: a Command of {100 * CHAIN} calls", once, f"100 replays of {CHAIN}", hundred, target=1.2)


def run() -> Iterator[Row]:
    for device in devices():
        try:
            srt.load(ADD, device)
        except srt.CompileError:  # a machine with no compiler runs what its cache holds
            continue
        yield from compare(device)
        yield scaling(device)
