"""Scenarios on real Ray clusters. test_batch_ray.py runs each in a network namespace that has no way out."""

import ipaddress
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import ray

import shortrt as srt
from shortrt.cli import main
from shortrt.tools.batch import cluster as clusters
from shortrt.tools.batch.connection import SILENT
from shortrt.tools.batch.folder import Folder

SOURCE = Path(__file__).with_name("batch.mlir")
X = np.random.default_rng(0).random((8002, 3), np.float32) + 1
NETWORK, WORKERS = "10.77.0", ("first", "second")
HEAD = f"{NETWORK}.1:6379"


def run(out, function="rounding", inputs="x-*.npy", **options):
    srt.batch(SOURCE, inputs, out, function=function, progress=False, **options)
    return [path.read_bytes() for path in sorted(Path(out).glob("*.npy"))]


def runs(out):
    return json.loads(Path(out, "manifest.json").read_text())["runs"]


@contextmanager
def at_batch(number, action):
    """Call `action` in the driver as it writes that batch. Gives a list of the batches that are written."""
    put, called, written = Folder.put, [], []

    def watched(self, batch, arrays):
        if batch >= number and not called:
            called.append(batch)
            action()
        written.append(batch)
        put(self, batch, arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "put", watched)
        yield written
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
    assert attempts_to_leave() == 0


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True)


def three_hosts(*resources):
    """This namespace is a head without CPUs, and a bridge leads to two workers. Nothing leads anywhere else."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)  # where ip keeps its namespaces
    ip("link add bridge0 type bridge")
    ip(f"address add {NETWORK}.1/24 dev bridge0")
    ip("link set bridge0 up")
    # Ray takes half a minute to notice a lost node by default.
    settings = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 8}
    settings["health_check_timeout_ms"] = 1000
    command = Path(sys.executable).with_name("ray")
    start = [command, "start", f"--object-store-memory={100 << 20}"]
    head = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--system-config={json.dumps(settings)}"]
    quiet = {"stdout": subprocess.DEVNULL, "check": True, "env": os.environ | SILENT}
    subprocess.run([command, "get-auth-token", "--generate"], **quiet)  # into the home that all three share
    subprocess.run([*start, *head, f"--node-ip-address={NETWORK}.1"], **quiet)
    for number, host in enumerate(WORKERS, 2):
        ip(f"netns add {host}")
        ip(f"link add {host} type veth peer name eth0 netns {host}")
        ip(f"link set {host} master bridge0 up")
        for words in (f"address add {NETWORK}.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {host} {words}")
        worker = [f"--address={HEAD}", f"--node-ip-address={NETWORK}.{number}", "--num-cpus=1", *resources]
        subprocess.run(["nsenter", f"--net=/run/netns/{host}", *start, *worker], **quiet)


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


def lose(host):
    for pid in map(int, ip(f"netns pids {host}").split()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def losses():
    expected = run("single")
    three_hosts()
    with both_ready():
        with at_batch(100, lambda: os.kill(actor_ids()[0], signal.SIGKILL)):
            assert run("process", ray=HEAD) == expected
        await_actors(0)
        # This host lives on and computes, but nothing reaches it or comes from it.
        with at_batch(100, lambda: ip(f"link set {WORKERS[0]} nomaster")) as written:
            assert run("cut", ray=HEAD) == expected
        assert sorted(written) == list(range(math.ceil(len(X) / 4)))
        for out in ("process", "cut"):
            (only,) = runs(out)
            assert (len(only["devices"]), only["rows"]) == (2, len(X))

        with (
            at_batch(100, lambda: lose(WORKERS[1])),
            pytest.raises(srt.DeviceError, match=r"Rows \d+ to \d+ failed on Ray: no actor is left"),
        ):
            run("all", ray=HEAD)
    assert run("all") == expected  # on this machine, from where the cluster stopped
    assert 0 < runs("all")[1]["rows"] < len(X)


def errors():
    three_hosts("--num-gpus=1")
    ray.init(HEAD)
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
