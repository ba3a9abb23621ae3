import os

import pytest

from shortrt.hal import cores

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="masks and control groups are Linux's")

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


def control_groups(root, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("membership", "files", "workers"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/\n", {"cpu.max": "800000 100000\n"}, None),
        ("0::/\n", {}, None),
        ("0::/pod/a:b\n", {"pod/cpu.max": "150000 50000\n", "pod/a:b/cpu.max": "400000 100000\n"}, 3),
        ("4:cpu,cpuacct:/docker/1f\n3:cpuset:/\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/\n", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, None),
        ("1:cpu:/job\n0::/\n", {"cpu/job/cpu.cfs_quota_us": "50000\n", "cpu/job/cpu.cfs_period_us": "10000\n"}, 5),
    ],
)
def test_the_quota_of_either_version_of_control_groups(tmp_path, monkeypatch, membership, files, workers):
    control_groups(tmp_path, membership, files)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_physical_cores", lambda: 8)
    assert cores.workers_within_quota() == workers


def test_workers_keep_to_the_mask_and_the_quota(tmp_path, run_python):
    control_groups(tmp_path, "0::/\n", {"cpu.max": "300000 100000\n"})
    done = run_python(f"""
        import os, pathlib, time, shortrt as srt
        from shortrt.hal import cores
        cores._GROUPS = pathlib.Path({str(tmp_path)!r})
        cores._MEMBERSHIP, cores._physical_cores = cores._GROUPS / "membership", lambda: 8
        os.sched_setaffinity(0, allowed := {{max(os.sched_getaffinity(0))}})
        for workers in (None, 1, 5):
            before = set(os.listdir("/proc/self/task"))
            srt.device(workers=workers)
            time.sleep(0.05)
            new = set(os.listdir("/proc/self/task")) - before
            assert all(os.sched_getaffinity(int(thread)) == allowed for thread in new)
            print(sum("iree-worker" in pathlib.Path(f"/proc/self/task/{{thread}}/comm").read_text() for thread in new))
    """)
    assert done.stdout.split() == ["3", "1", "5"], done.stderr
