"""One of the zoo's models on a GPU, in shortrt and in PyTorch, with its inputs and its results on the device."""

import copy
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from architectures.catalogue import cache_folder
from architectures.exporting import quietly
from filelock import FileLock
from trials.comparing import Array

import shortrt as srt
from shortrt.hal.device import backend_of

from benchmarks.harness import settings, take_turns
from benchmarks.peers import Contender, Feed, distance, shapes_of
from benchmarks.subjects import Subject, subject

OURS, EAGER, COMPILED = "shortrt", "eager", "compiled"
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Of the distance from eager PyTorch in float32. Twice eager's own distance in that precision passes as well.
_TOLERANCES = {"float32": 1e-3, "bf16": 2e-2}
_WARM_UP = 4  # calls, after which both sides replay a graph


class Entrant(NamedTuple):
    """A call that returns when the device has finished, and a way to bring one of its results to the host."""

    call: Callable[[], Sequence[Any]]
    to_host: Callable[[Any], Array]

    def warmed_up(self) -> Contender:
        for _ in range(_WARM_UP):
            self.call()
        return Contender.of(self.call)._replace(results=lambda: list(map(self.to_host, self.call())))


class OutOfTime(BaseException):
    """No `Exception`, since PyTorch's compiler would catch that and go on."""


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Interrupt the block at this `time.time()`."""

    def interrupt(*_: object) -> None:
        raise OutOfTime("it was not ready in time")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def in_shortrt(model: Subject, feed: Feed, device: srt.Device, precision: str) -> Contender:
    """Built for these shapes, as PyTorch's compiled module is. The race compares the values itself."""
    kept = {x.name: feed[x.name] for x in onnx.load(model.model, load_external_data=False).graph.input}
    rounding: Any = None if precision == "float32" else precision
    program = srt.load(model.model, device, shapes=shapes_of(kept), precision=rounding, check=False)
    arrays = [srt.asarray(x, device=device) for x in kept.values()]

    def call() -> Sequence[Any]:
        results = program(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        results[0].wait()
        return results

    return Entrant(call, srt.DeviceArray.numpy).warmed_up()


def in_pytorch(network: Any, feed: Feed) -> Contender:
    tensors = [torch.from_numpy(x).to(TORCH_DEVICE) for x in feed.values()]
    wait = torch.get_device_module(TORCH_DEVICE).synchronize

    def call() -> Any:
        results = network(*tensors)
        wait()
        return results

    return Entrant(call, lambda y: y.float().cpu().numpy()).warmed_up()


class Race:
    """One model in one precision, at one batch."""

    def __init__(self, model: Subject, network: Any, batch: int, precision: str) -> None:
        sizes = model.architecture.size(model.size).runs()[0] | {"batch": batch}
        self.feed = model.architecture.feed(sizes, np.random.default_rng(0))
        self._facts = {"model": model.architecture.name, "batch": batch, "precision": precision}
        self._reference, self._tolerance = in_pytorch(network, self.feed), _TOLERANCES[precision]
        self._contenders: dict[str, Contender] = {}
        self._distances: dict[str, float] = {}
        self._problems: dict[str, str] = {}

    def enter(self, name: str, make: Callable[[], Contender], deadline: float) -> None:
        """One that fails, or whose values are wrong, is left out with the reason."""
        try:
            with until(deadline), quietly():
                contender = make()
                self._distances[name] = found = distance(contender, self._reference)
        except (Exception, OutOfTime) as error:  # a compiler may raise anything
            self._problems[name] = f"{type(error).__name__}: {error}"
            return
        if found <= max(self._tolerance, 2 * self._distances.get(EAGER, 0)):
            self._contenders[name] = contender
        else:
            self._problems[name] = f"its values are {found:.2g} of their length away from eager float32"

    def run(self) -> dict[str, Any]:
        medians = take_turns(*(each.turn for each in self._contenders.values()), rounds=3, seconds=settings.seconds)
        seconds = dict(zip(self._contenders, medians, strict=True))
        ratios = {name: seconds[OURS] / seconds[name] for name in seconds if name != OURS and OURS in seconds}
        outcome = {"seconds": seconds, "ratios": ratios, "distances": self._distances, "problems": self._problems}
        return self._facts | outcome


def prepare(
    name: str, size: str, batches: Sequence[int], precision: str, uri: str, compiles: bool, deadline: float
) -> list[Race]:
    """PyTorch's compiler comes last, so that the others can race even if it takes too long."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_folder() / f"{name}.lock"):  # the other precision's process exports it too
        model = subject(name, size)
    # By default, convolutions on NVIDIA's GPUs round their operands to 10 bits.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    device, exact = srt.device(uri), model.network().to(TORCH_DEVICE)
    network = exact if precision == "float32" else in_bf16(exact)
    races = [Race(model, exact, batch, precision) for batch in batches]
    for race in races:
        race.enter(EAGER, partial(in_pytorch, network, race.feed), deadline)
        race.enter(OURS, partial(in_shortrt, model, race.feed, device, precision), deadline)
    if compiles:
        compiled = torch.compile(network, mode="reduce-overhead", dynamic=False)
        for race in races:
            race.enter(COMPILED, partial(in_pytorch, compiled, race.feed), deadline)
    return races


def in_bf16(network: Any) -> Callable[..., Any]:
    """As near as PyTorch comes to `precision="bf16"`: autocast, with the weights of products rounded beforehand."""
    rounded = copy.deepcopy(network)
    for layer in rounded.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
            layer.bfloat16()

    def call(*tensors: Any) -> Any:
        with torch.autocast(TORCH_DEVICE, torch.bfloat16):
            return rounded(*tensors)

    return call


def machine(uri: str) -> dict[str, str]:
    """What raced."""
    on_gpu = TORCH_DEVICE == "cuda"
    return {
        "device": uri,
        "card": backend_of(uri).info["name"],
        "torch": str(torch.__version__),
        "torch_device": torch.cuda.get_device_name() if on_gpu else "the CPU",
    }
