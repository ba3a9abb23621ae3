"""Joining a Ray cluster, or starting one that stays on loopback."""

import importlib
import logging
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from shortrt.errors import ArgumentError, DeviceError, Error, require

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
# Even without statistics, a head asks the metadata services of three clouds where it is, and reports that they are off.
# It has no setting to stop that, but honours a proxy, and nothing can listen on port 0.
SILENT = {"RAY_USAGE_STATS_ENABLED": "0", "no_proxy": "127.0.0.1,localhost"}
SILENT |= dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:0")


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected for the length of the block. A connection that was there before stays."""
    ray = require("ray", "ray")
    if ray.is_initialized():
        if address != "auto":
            raise ArgumentError(f'This process is connected to Ray already, but ray={address!r}.\nGive ray="auto".')
        yield ray
        return
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        try:
            if address == "local":
                with _loopback_only():
                    ray.init("local", include_dashboard=False, **_QUIET)
            else:
                _knock(address)
                ray.init(address, **_QUIET)
        except Exception as error:  # Ray has no one class for these
            raise DeviceError(
                f"Cannot {'start Ray' if address == 'local' else f'join the Ray cluster at {address}'}: {error}\n"
                "Run this on a node of a cluster and give its head's HOST:PORT or `auto`, or give `local` to start one."
            ) from None
        yield ray


@contextmanager
def translated_errors(ray: Any) -> Iterator[None]:
    """Raise what an actor raised as itself, and Ray's own errors as a DeviceError."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if not isinstance(cause, Error):
            raise DeviceError(f"Ray failed: {error}\nDoes every node have the same shortrt as this one?") from None
        kind = next(kind for kind in type(cause).__mro__ if kind.__module__ == Error.__module__)
        hint = "\nEvery node must see the same files at the same paths." if "Cannot read" in str(cause) else ""
        raise kind(f"On a Ray node: {cause}{hint}") from None


def _knock(address: str) -> None:
    """Ray itself would go on trying a wrong address for minutes."""
    if found := re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]+)", address):
        socket.create_connection((found[1], int(found[2])), timeout=10).close()


@contextmanager
def _loopback_only() -> Iterator[None]:
    """Have the Ray nodes that start within the block listen on loopback alone, and contact nobody."""
    # Ray swaps a loopback address that it is given for the machine's public one, unless clusters are switched off.
    settings = SILENT | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    before = {name: os.environ.get(name) for name in settings}
    _configure(settings)
    try:
        yield
    finally:
        _configure(before)


def _configure(settings: Mapping[str, str | None]) -> None:
    for name, value in settings.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    # Ray's children read these from the environment, but this process did so only on import.
    importlib.reload(importlib.import_module("ray._private.ray_constants"))
