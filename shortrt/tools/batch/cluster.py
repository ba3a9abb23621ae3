"""Running batches on a Ray cluster, with an actor for each device.

Actors read their rows from shared storage and return results. Only the driver writes, so an actor that outlives a
killed driver can do no harm. Ray hands out the tasks, restarts an actor that dies, and runs its task again.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, NamedTuple

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, DeviceError, Error
from shortrt.execution.signature import Signature
from shortrt.hal.backend import DRIVERS
from shortrt.hal.cores import MAX_WORKERS
from shortrt.hal.device import device
from shortrt.hal.placement import vulkan_uri
from shortrt.hal.vulkan import physical_devices
from shortrt.tools.batch.connection import connected, translated_errors
from shortrt.tools.batch.folder import Folder
from shortrt.tools.batch.manifest import versions
from shortrt.tools.batch.model import Model
from shortrt.tools.batch.pipeline import SLOTS, TICK, Failure, Lane, explain, first_failure
from shortrt.tools.batch.plan import Plan

_RETRIES = 3  # of a task whose actor dies, before the run is given up
_TASK_SECONDS, _TASK_BYTES = 1.0, 64 << 20
_PATIENCE = 60  # seconds of waiting for a first actor before saying so


class Outcome(NamedTuple):
    """What an actor made of a task."""

    first: int  # the task's first batch
    results: dict[int, list[Array]]
    failure: Failure | None
    where: str
    seconds: float


class Worker:
    """The actor. It loads on first use, so that an error reaches the driver as itself and a restart needs no help.

    Every call brings `shared`: references to the model and then the plan, which an actor fetches only once.
    """

    def __init__(self, driver: str, cpus: int) -> None:
        self._driver, self._cpus = driver, cpus
        self._lane: Lane | None = None
        self._plan: Plan | None = None

    def _loaded(self, shared: Sequence[Any]) -> Lane:
        import ray

        if self._lane is None:
            uri = self._driver
            if uri == "vulkan":
                uri = vulkan_uri(str(ray.get_gpu_ids()[0]), physical_devices())
            workers = min(self._cpus, MAX_WORKERS) if uri == "local-task" else None
            self._lane = Lane(ray.get(shared[0]), device(uri, workers=workers))
        return self._lane

    def load(self, shared: Sequence[Any]) -> tuple[Signature, dict[str, Any]]:
        lane = self._loaded(shared)
        return lane.signature, lane.record | {"versions": versions()}

    def run(self, shared: Sequence[Any], batches: Sequence[int]) -> Outcome:
        import ray

        self._plan = plan = self._plan or ray.get(shared[1])
        lane, results, started = self._loaded(shared), {}, time.monotonic()

        def keep(batch: int, arrays: Sequence[Array]) -> None:
            results[batch] = [array.copy() for array in arrays]

        failure = first_failure(lane.start(plan, iter(batches), keep, threading.Event()))
        where = "{uri} of {host}".format_map(lane.record)
        return Outcome(batches[0], results, failure, where, time.monotonic() - started)


class Cluster:
    """The devices of these drivers on every node that is up when the run starts."""

    def __init__(self, model: Model, drivers: Sequence[str], address: str, cleanup: ExitStack) -> None:
        if unknown := [driver for driver in drivers if driver not in DRIVERS]:
            raise ArgumentError(
                f"Ray chooses among a node's devices, so it takes a driver's name, but got {unknown[0]!r}.\n"
                f"Give one of: {', '.join(DRIVERS)}."
            )
        self._ray = ray = cleanup.enter_context(connected(address))
        cleanup.enter_context(translated_errors(ray))
        errors = ray.exceptions
        self._lost = (errors.RayActorError, errors.ActorUnschedulableError, errors.ObjectLostError)
        self._ready: list[Any] = []
        self._loading: dict[Any, Any] = {}
        self.devices: list[dict[str, Any]] = []
        self._signatures: list[Signature] = []
        self._shared = [ray.put(model)]
        cleanup.callback(self._hear_out)
        for driver in dict.fromkeys(drivers):
            for actor in self._place(driver):
                cleanup.callback(ray.kill, actor)
                self._loading[actor.load.remote(self._shared)] = actor
        self._await_actor()
        if not self._ready:
            raise DeviceError("Every Ray actor died while it loaded the program.\nIs shortrt installed on every node?")
        self.signature = self._signatures[0]

    def _hear_out(self) -> None:
        """Ray prints every error that nobody fetched, and actors tend to fail to load all alike."""
        for loaded in self._loading:
            with suppress(self._ray.exceptions.RayError):
                self._ray.get(loaded, timeout=TICK)

    def _place(self, driver: str) -> list[Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        resource, actors = "CPU" if driver.startswith("local-") else "GPU", []
        for node in self._ray.nodes():
            count = int(node["Resources"].get(resource, 0)) if node["Alive"] else 0
            cpus = {"local-task": count, "local-sync": 1}.get(driver, 0)
            options = {"num_cpus": cpus, "num_gpus": int(resource == "GPU")}
            options |= {"max_restarts": -1, "max_task_retries": _RETRIES}
            # Were it free to move, the actor of a lost node would wait for a free device, and its task with it.
            here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            actor = self._ray.remote(**options, scheduling_strategy=here)(Worker)
            actors += [actor.remote(driver, cpus) for _ in range(min(count, 1) if driver == "local-task" else count)]
        if not actors:
            raise DeviceError(
                f"No node of the Ray cluster has a {resource}, which {driver} needs.\n"
                f"Start one with --num-{resource.lower()}s, or give another device."
            )
        return actors

    def _admit(self, timeout: float) -> list[Any]:
        """The actors that have become ready. The run does not wait for those that are slow to start."""
        actors = []
        for loaded in self._ray.wait(list(self._loading), timeout=timeout)[0] if self._loading else ():
            actor = self._loading.pop(loaded)
            try:
                signature, record = self._ray.get(loaded)
            except self._lost:
                continue
            self._signatures.append(signature)
            self.devices.append(record)
            actors.append(actor)
        self._ready += actors
        return actors

    def _await_actor(self) -> None:
        while self._loading and not self._ready:
            started = time.monotonic()
            self._admit(_PATIENCE)
            if not self._ready and time.monotonic() - started >= _PATIENCE:
                logging.getLogger("shortrt").warning("Waiting for a Ray actor to get its device and compile.")

    def run(self, plan: Plan, folder: Folder, tick: Callable[[], None]) -> None:
        """Write every missing batch, and call `tick` now and then."""
        self._shared.append(self._ray.put(plan))
        size = 0
        while (first := next(folder.missing(), None)) is not None:
            self._await_actor()
            if not self._ready:
                raise explain(plan, Failure(first, DeviceError("no actor is left, since their nodes are lost.")), "Ray")
            # One batch goes ahead alone, to show how many make a good task.
            tasks = _groups(folder.missing(), size) if size else iter([[first]])
            for outcome in self._outcomes(plan, tasks, tick):
                self._store(plan, folder, outcome)
                size = size or _task_size(outcome, plan.batches // (len(self._ready) + len(self._loading)))

    def _outcomes(self, plan: Plan, tasks: Iterator[list[int]], tick: Callable[[], None]) -> Iterator[Outcome]:
        """Feed a pool of the actors. Ends early if a node is lost, and the run then resumes on the others."""
        pool, outcome = self._ray.util.ActorPool(self._ready), None
        running: dict[int, tuple[Any, Any, list[int]]] = {}

        def call(actor: Any, batches: list[int]) -> Any:
            running[batches[0]] = actor, (reference := actor.run.remote(self._shared, batches)), batches
            return reference

        while True:
            for actor in self._admit(0):
                pool.push(actor)
            while pool.has_free() and (task := next(tasks, None)):
                pool.submit(call, task)
            if outcome:  # only now, so that its actor works while it is written
                del running[outcome.first]
                yield outcome
            tick()
            if not pool.has_next():
                return
            try:
                outcome = pool.get_next_unordered(TICK)
            except TimeoutError:
                outcome = None
            except self._lost:
                break
        for actor, reference, batches in running.values():
            if self._gives(reference):
                yield self._ray.get(reference)
            elif self._gives(actor.load.remote(self._shared)):
                died = DeviceError("the actor died on them again and again. Ray's logs say why.")
                raise explain(plan, Failure(batches[0], died), "Ray", last=batches[-1])
            else:
                self._ready.remove(actor)

    def _store(self, plan: Plan, folder: Folder, outcome: Outcome) -> None:
        for batch, arrays in sorted(outcome.results.items()):
            try:
                folder.put(batch, arrays)
            except (Error, OSError) as error:
                raise explain(plan, Failure(batch, error), outcome.where) from None
        if outcome.failure:
            raise explain(plan, outcome.failure, outcome.where)

    def _gives(self, reference: Any) -> bool:
        """Whether a task ends with its actor alive."""
        try:
            self._ray.get(reference)
        except self._lost:
            return False
        return True


def _groups(batches: Iterator[int], size: int) -> Iterator[list[int]]:
    while group := list(islice(batches, size)):
        yield group


def _task_size(sample: Outcome, share: int) -> int:
    """Enough batches to keep an actor's slots busy and Ray's overhead small, but several tasks for each actor."""
    nbytes = sum(array.nbytes for arrays in sample.results.values() for array in arrays)
    by_time = max(int(_TASK_SECONDS / max(sample.seconds, 1e-4)), 4 * SLOTS)
    return max(1, min(by_time, _TASK_BYTES // max(nbytes, 1), share // 4))
