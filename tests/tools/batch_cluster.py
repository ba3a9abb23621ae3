"""Scenarios on real Ray clusters. test_batch_ray.py runs each in a network namespace that has only loopback."""

import ipaddress
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import shortrt as srt
from shortrt.cli import main
from shortrt.tools.batch import cluster as clusters
from shortrt.tools.batch.connection import loopback_only
from shortrt.tools.batch.folder import Folder

SOURCE = Path(__file__).with_name("batch.mlir")
X = np.random.default_rng(0).random((8002, 3), np.float32) + 1


def run(out, function="rounding", inputs="x-*.npy", **options):
    srt.batch(SOURCE, inputs, out, function=function, progress=False, **options)
    return [path.read_bytes() for path in sorted(Path(out).glob("*.npy"))]


def runs(out):
    return json.loads(Path(out, "manifest.json").read_text())["runs"]


@contextmanager
def at_batch(number, action):
    """Call `action` in the driver as it writes that batch."""
    put, called = Folder.put, []

    def watched(self, batch, arrays):
        if batch >= number and not called:
            called.append(batch)
            action()
        put(self, batch, arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "put", watched)
        yield
    assert called


def actor_ids(title=b"ray::Worker"):
    """The processes of this namespace that are actors."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(path.parent.name)] * path.read_bytes().startswith(title)
        except OSError:
            continue
    return found


def await_actors(count):
    deadline = time.monotonic() + 120
    while len(actor_ids()) != count:
        assert time.monotonic() < deadline, actor_ids()
        time.sleep(0.1)


def listening():
    addresses = []
    for table in ("tcp", "tcp6"):
        for line in Path("/proc/net", table).read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == "0A":
                words = np.frombuffer(bytes.fromhex(local.partition(":")[0]), ">u4").astype("=u4")
                address = ipaddress.ip_address(words.tobytes())
                addresses.append(getattr(address, "ipv4_mapped", None) or address)
    return addresses


def attempts_to_leave():
    """The kernel counts every packet and connection that has no route, which here is all but loopback's."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def local():
    seen, environment = [], dict(os.environ)
    words = ["batch", str(SOURCE), "--function=rounding", "--input=@x-*.npy", "--out=out", "--ray=local"]
    with at_batch(1000, lambda: seen.extend(listening())):
        assert main(words) == 0
    assert run("out") == run("single")
    assert len(seen) >= 3 and all(address.is_loopback for address in seen), seen
    assert not ray.is_initialized() and "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ.keys() - environment
    assert runs("out")[0]["versions"]["ray"] == ray.__version__
    await_actors(0)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(srt.DeviceError, match="Cannot join the Ray cluster"):
            run("nowhere", ray=f"127.0.0.1:{closed.getsockname()[1]}")


@contextmanager
def two_workers(**resources):
    """A head without CPUs and two worker nodes."""
    # The defaults take half a minute to notice a lost node.
    settings = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 8}
    small = {"object_store_memory": 100 << 20, "include_dashboard": False}
    with loopback_only():
        cluster = Cluster()
        cluster.add_node(num_cpus=0, _system_config=settings, **small)
        try:
            yield cluster, [cluster.add_node(num_cpus=1, **resources, **small) for _ in range(2)]
        finally:
            ray.shutdown()
            cluster.shutdown()


@contextmanager
def both_ready():
    """Hold the run until both actors have loaded, so that each takes part however busy the machine is."""
    start = clusters.Cluster.run

    def patiently(self, *args):
        while self._loading:
            self._admit(1)
        start(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters.Cluster, "run", patiently)
        yield


def lose(cluster, node, actors_left):
    cluster.remove_node(node, allow_graceful=False)
    await_actors(actors_left)  # an actor outlives its node for a moment, which can be enough to finish the run


def kills():
    expected = run("single")
    with two_workers() as (cluster, nodes), both_ready():
        with at_batch(100, lambda: os.kill(actor_ids()[0], signal.SIGKILL)):
            assert run("process", ray=cluster.address) == expected
        await_actors(0)
        with at_batch(100, lambda: lose(cluster, nodes[0], actors_left=1)):
            assert run("node", ray=cluster.address) == expected
        for out in ("process", "node"):
            (only,) = runs(out)
            assert (len(only["devices"]), only["rows"]) == (2, len(X))

        with (
            at_batch(100, lambda: lose(cluster, nodes[1], actors_left=0)),
            pytest.raises(srt.DeviceError, match=r"Rows \d+ to \d+ failed on Ray: no actor is left"),
        ):
            run("all", ray=cluster.address)
    assert run("all") == expected  # on this machine, from where the cluster stopped
    assert 0 < runs("all")[1]["rows"] < len(X)


def errors():
    with two_workers(num_gpus=1) as (cluster, _):
        ray.init(cluster.address)
        with pytest.raises(srt.ArgumentError, match="connected to Ray already"):
            run("other", ray="local")

        bad = X[:400].copy()
        bad[203, 0] = -1
        with pytest.raises(srt.DeviceError, match=r"Rows 200 to 203 failed on local-sync of .*not positive"):
            run("bad", "picky", bad, ray="auto", device="local-sync")
        assert runs("bad")[0]["rows"] > 0

        with pytest.raises(srt.ArgumentError, match=r"On a Ray node: .* has no function 'absent'"):
            run("absent", "absent", ray="auto")

        if any(device.uri == "vulkan" for device in srt.devices()):
            assert run("gpu", inputs=X[:50], ray="auto", device="vulkan") == run("one", inputs=X[:50], device="vulkan")

        # Every actor is killed as soon as it runs a task, as a batch that crashes the program would have it.
        done, clusters._RETRIES = threading.Event(), 1

        def reap():
            while not done.wait(0.03):
                for pid in actor_ids(b"ray::Worker.run"):
                    os.kill(pid, signal.SIGKILL)

        reaper = threading.Thread(target=reap)
        try:
            with at_batch(0, reaper.start), pytest.raises(srt.DeviceError, match=r"Rows \d+ to \d+ .* died on them"):
                run("fatal", inputs=np.tile(X, (10, 1)), ray="auto")
        finally:
            done.set()
        assert ray.is_initialized()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this only where there is no network."
    for number, part in enumerate(np.array_split(X, 3)):
        np.save(f"x-{number}.npy", part)
    globals()[sys.argv[1]]()
    assert attempts_to_leave() == 0
