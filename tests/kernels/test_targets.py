"""Each target finds its row in the table."""

import pytest

from shortrt.compiler import resolve_target
from shortrt.kernels.targets import table

CHIPS = {
    "AVX-512 with bf16": "cooperlake sapphirerapids znver4",
    "AVX-512 with VNNI": "cascadelake icelake-server",
    "AVX-512": "x86-64-v4 skylake-avx512",
    "AVX2 with VNNI": "alderlake sierraforest",
    "AVX2": "x86-64-v3 skylake znver3",
    "AVX": "ivybridge",
    "SSE2": "x86-64 nehalem",
    "NEON": "aarch64 neoverse-n1 apple-m1",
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
        ("asimd", "NEON"),
        ("", "any other"),
    ],
)
def test_the_host(extensions, name, monkeypatch):
    monkeypatch.setattr(table, "numpy_cpu_features", dict)
    monkeypatch.setattr(table, "has_feature", lambda extension: extension in extensions.split())
    assert table.machine_for(resolve_target("cpu:host")) == table.CPUS[name].machine
