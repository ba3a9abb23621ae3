"""Each target finds its row in the table."""

import io
import sys

import pytest

from shortrt.compiler import resolve_target
from shortrt.compiler.driver import targets
from shortrt.formats.vmfb import cpu
from shortrt.kernels.targets import table

CHIPS = {
    "AVX-512 with bf16": "cooperlake sapphirerapids znver4",
    "AVX-512 with VNNI": "cascadelake icelake-server",
    "AVX-512": "x86-64-v4 skylake-avx512",
    "AVX2 with VNNI": "alderlake sierraforest",
    "AVX2": "x86-64-v3 skylake znver3",
    "AVX": "ivybridge",
    "SSE2": "x86-64 nehalem",
    "NEON with i8mm": "neoverse-v1 neoverse-n2 cortex-a510 cortex-a720 cortex-x925 apple-m2 ampere1a grace",
    "NEON with dot products": "neoverse-n1 cortex-a55 cortex-a76 cortex-a78c cortex-x1 apple-m1",
    "NEON": "aarch64 cortex-a53 cortex-a72",
}


@pytest.mark.parametrize("name", CHIPS)
def test_a_named_chip(name):
    for chip in CHIPS[name].split():
        assert table.machine_for(resolve_target(f"cpu:{chip}")) == table.CPUS[name].machine, chip


@pytest.mark.parametrize(
    ("extensions", "name"),
    [
        ("sse2 avx avx2 avxvnni avx512bw avx512vnni avx512bf16", "AVX-512 with bf16"),
        ("sse2 avx avx2 avx512bw", "AVX-512"),
        ("sse2 avx avx2 avxvnni", "AVX2 with VNNI"),
        ("sse2 avx avx2 avx512vnni avx512bf16", "AVX2"),  # a virtual machine may hide some
        ("sse2", "SSE2"),
        ("asimd dotprod i8mm", "NEON with i8mm"),
        ("asimd dotprod", "NEON with dot products"),
        ("asimd", "NEON"),
        ("", "any other"),
    ],
)
def test_the_host(extensions, name, monkeypatch):
    monkeypatch.setattr(table, "numpy_cpu_features", dict)
    monkeypatch.setattr(table, "has_feature", lambda extension: extension in extensions.split())
    assert table.machine_for(resolve_target("cpu:host")) == table.CPUS[name].machine


def test_an_arm_host_is_known_by_the_features_that_linux_lists(monkeypatch):
    listing = "processor : 0\nFeatures : fp asimd atomics asimddp i8mm\nCPU implementer : 0x61\n"
    monkeypatch.setattr(cpu, "open", lambda _: io.StringIO(listing), raising=False)
    monkeypatch.setattr(cpu, "_host_features", cpu._host_features.__wrapped__)
    monkeypatch.setattr(table, "numpy_cpu_features", lambda: {"ASIMD": True})
    monkeypatch.setattr(sys, "platform", "linux")
    host, named = resolve_target("cpu:host"), resolve_target("cpu:cortex-a72")
    assert table.machine_for(host) == table.CPUS["NEON with i8mm"].machine
    assert "--iree-llvmcpu-target-cpu-features=+lse,+dotprod,+i8mm" in targets.with_host_features(host.flags)
    assert targets.with_host_features(named.flags) == named.flags
