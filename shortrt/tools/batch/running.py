"""A batch run from start to end: check everything, claim the folder, do what is missing, publish."""

import logging
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.execution.parameters import Parameters, StrPath
from shortrt.execution.signature import Signature
from shortrt.hal.device import Device, as_device
from shortrt.loading import Shapes
from shortrt.tools.batch import folder as folders
from shortrt.tools.batch import manifest as manifests
from shortrt.tools.batch.folder import Folder
from shortrt.tools.batch.hashing import hash_files
from shortrt.tools.batch.inputs import Given, as_pairs, gather
from shortrt.tools.batch.manifest import Manifest
from shortrt.tools.batch.model import Model
from shortrt.tools.batch.pipeline import TICK, Machine, keeps_state
from shortrt.tools.batch.plan import Plan, check_results, make_plan

Devices = Device | str | Sequence[Device | str] | None


class Engine(Protocol):
    """Where batches run: a `Machine` or a `Cluster`."""

    signature: Signature
    devices: list[dict[str, Any]]

    def run(self, plan: Plan, folder: Folder, tick: Callable[[], None]) -> None: ...


def batch(
    path: StrPath | Sequence[StrPath],
    inputs: Any,
    out: StrPath,
    *,
    batch_size: int | None = None,
    function: str | None = None,
    device: Devices = None,
    parameters: Parameters | None = None,
    flags: Iterable[str] = (),
    shapes: Shapes | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> dict[str, Array]:
    """Run a program over every row of `inputs`, and write one `NAME.npy` for each result into the folder `out`.

    `inputs` is a dict by name, a list in order, or one source. A source is a .npy, .npz or .safetensors file, a glob
    or a list of shards, an array, or a number that every batch gets. `batch_size` is needed unless the program fixes
    it. `device` may be several, and `ray` is a cluster's address, or "local" to start one. The rest is as for `load()`.

    A run that was stopped goes on when it is called again. Returns the results by NAME, mapped read-only.

    >>> rows = np.ones((5, 16), np.float32)
    >>> shapes = {"w1": (16, 32), "b1": 32, "w2": (32, 4), "b2": 4}
    >>> weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    >>> batch("programs/mlp.mlir", {"x": rows}, "results", batch_size=4, parameters=weights)["y"].shape
    (5, 4)
    """
    started = time.monotonic()
    given = gather(as_pairs(inputs))
    model = Model(path, function, parameters, flags, shapes)
    manifest = run(model, given, out, batch_size, device, ray, progress, started)
    return folders.open_results(Path(out), manifest)


def run(
    model: Model,
    given: Sequence[Given],
    out: StrPath,
    batch_size: int | None,
    device: Devices,
    ray: str | None,
    progress: bool,
    started: float,
) -> Manifest:
    """Complete the folder `out`, and give its manifest. `started` is when the caller began to prepare."""
    path = _folder_path(out)
    if batch_size is not None:
        if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
            raise ArgumentError(f"The batch size must be a whole number, one or more, but got {batch_size!r}.")
        batch_size = operator.index(batch_size)
    if not model.shapes and (declared := model.declared_signature()):
        # Every batch has one shape, and code compiled for it is much faster than code for any.
        draft = make_plan(declared, given, batch_size)
        model.shapes = {str(v.name): draft.shape_of(a) for v, a in zip(declared.inputs, draft.arguments, strict=True)}
        batch_size = draft.batch_size

    with ExitStack() as cleanup:
        engine = _engine(model, device, ray, cleanup)
        plan = make_plan(engine.signature, given, batch_size)
        check_results(plan)
        with _bar(
            progress, desc="hashing", total=sum(f.size for f in plan.files), unit="B", delay=1, leave=False
        ) as bar:
            hash_files(plan.files, bar.update)
        wanted = manifests.new(model.record(plan.signature), plan.record())
        stored = folders.inspect(path, wanted)
        if not (stored and folders.is_finished(path, stored)):
            with folders.claim(path, wanted, plan) as folder:
                if not folder.manifest["complete"]:
                    _complete(engine, plan, folder, ray, progress, started)
                stored = folder.manifest
        return stored


def _folder_path(out: StrPath) -> Path:
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise ArgumentError(f"The results need the path of a folder, but got {out!r:.60}.")
    if os.path.lexists(out) and not os.path.isdir(out):
        raise ArgumentError(f"{out} exists and is not a folder.\nGive a folder for the results.")
    return Path(out).absolute()


def _engine(model: Model, device: Devices, ray: str | None, cleanup: ExitStack) -> Engine:
    devices: list[Any] = list(device) if isinstance(device, list | tuple) and device else [device or "local-task"]
    if ray is None:
        return Machine(model, [as_device(each) for each in devices], cleanup)
    if not isinstance(ray, str) or not ray:
        raise ArgumentError(f'ray must be the address of a cluster, "auto" or "local", but got {ray!r}.')
    from shortrt.tools.batch.cluster import Cluster

    return Cluster(model, [str(each) for each in devices], ray, cleanup)


def _bar(shown: bool, **options: Any) -> "tqdm[Any]":
    # A log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr and sys.stderr.isatty() else 10
    return tqdm(disable=not shown, mininterval=interval, unit_scale=options["unit"] == "B", smoothing=0.1, **options)


def _complete(engine: Engine, plan: Plan, folder: Folder, ray: str | None, progress: bool, started: float) -> None:
    if keeps_state(plan.signature):
        logging.getLogger("shortrt").warning("The program may keep state, so each batch gets a fresh instance of it.")
    before, began = folder.rows_done, time.monotonic()
    seconds = {"prepare": round(began - started, 3), "run": None}
    record: dict[str, Any] = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "devices": engine.devices,
        "ray": ray,
        "versions": manifests.versions() | ({"ray": metadata.version("ray")} if ray else {}),
        "rows": None,  # these stay so if the run is killed
        "seconds": seconds,
        "error": None,
    }
    folder.manifest["runs"].append(record)
    folder.save_manifest()
    saved = began

    def tick() -> None:
        nonlocal saved
        bar.update(folder.rows_done - bar.n)
        if time.monotonic() - saved >= TICK:
            saved = time.monotonic()
            folder.checkpoint()

    def note_end() -> None:
        record["rows"], seconds["run"] = folder.rows_done - before, round(time.monotonic() - began, 3)

    try:
        with _bar(progress, total=plan.rows, initial=before, unit=" rows") as bar:
            try:
                engine.run(plan, folder, tick)
            finally:
                bar.update(folder.rows_done - bar.n)
        folder.publish()
    except BaseException as error:
        with suppress(OSError):  # a full disk must not hide the error that it caused
            folder.checkpoint()
            note_end()
            record["error"] = str(error) or type(error).__name__
            folder.save_manifest()
        raise
    note_end()
    folder.save_manifest(complete=True)
