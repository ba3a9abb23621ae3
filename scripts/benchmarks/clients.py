"""The inference of real clients of ONNX Runtime, through `shortrt.onnxruntime` and through ONNX Runtime itself."""

import copy
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import onnxruntime
from clients import CLIENTS

import shortrt.onnxruntime

from benchmarks.harness import Row, settings
from benchmarks.peers import ONNX_RUNTIME, THREADS, Contender, race, setting

Runs = list[tuple[Any, Any, Any]]  # each a session, the names of outputs and a feed


def _recorded(client: str) -> Runs:
    """What the client asks of ONNX Runtime."""
    runs: Runs = []
    run = onnxruntime.InferenceSession.run

    def noted(session: Any, names: Any, feed: Any, *rest: Any) -> Any:
        runs.append((session, names, copy.deepcopy(feed)))
        return run(session, names, feed, *rest)

    with mock.patch.object(onnxruntime.InferenceSession, "run", noted):
        CLIENTS[client]()
    return runs


def _threads(session: Any) -> int:
    return int(session.get_session_options().intra_op_num_threads or THREADS)


def _ours(session: Any) -> shortrt.onnxruntime.InferenceSession:
    options = shortrt.onnxruntime.SessionOptions()
    options.intra_op_num_threads = session.get_session_options().intra_op_num_threads
    return shortrt.onnxruntime.InferenceSession(session._model_path or session._model_bytes, options)


def _again(runs: Runs) -> list[Any]:
    return [session.run(names, feed) for session, names, feed in runs]


def run() -> Iterator[Row]:
    """Each side has the client's own models, threads and inputs."""
    for client in filter(re.compile(settings.pattern).search, CLIENTS):
        theirs = _recorded(client)
        sessions = {session: _ours(session) for session in {session for session, _, _ in theirs}}
        ours = [(sessions[session], names, feed) for session, names, feed in theirs]
        mine, peer = (Contender.of(partial(_again, runs)) for runs in (ours, theirs))
        mine.results()
        name, threads = f"{client}, {len(ours)} runs", max(map(_threads, sessions))
        yield race(name, mine, {ONNX_RUNTIME: peer}, 0.9, setting(threads=threads))
