"""Kernels that are wrong on purpose, each beside one that is right, and what the stand-in for CUDA counts."""

import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from cuda_calls import launch_graph, module, process

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="builds ELF libraries")]

ROOT = Path(__file__).parents[2]
ILLEGAL_ADDRESS, INVALID_PTX = 700, 218
# Each thread has the address of its own word of `tile` in %r2, and of the array in %d0.
OWN_WORDS = "mov.u32 %r2, tile; mad.lo.u32 %r2, %t, 4, %r2; mad.wide.u32 %d0, %t, 4, %at0;"
TILE = ".shared .align 16 .b8 tile[256];"
SHUFFLE = "shfl.sync.bfly.b32 %r3, %t, 1, 31"
MMA = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r4, %r5, %r6, %r7}, {%t, %t}, {%t}, {%r0, %r0, %r0, %r0};"

# The rule, a kernel of 64 threads with a gap, and what makes it right and wrong there.
MISTAKES = {
    "past an array": ("out of bounds: it loads 4 bytes at 256 ", "ld.global.b32 %r3, [%d0+GAP];", "0", "4"),
    "before an array": ("out of bounds: it stores 4 bytes at -4 ", "st.global.b32 [%d0+GAP], %t;", "0", "-4"),
    "a vector's used tail": (
        "out of bounds: it loads 16 bytes at 0 .* which has 12",
        "ld.global.v4.b32 {%r3, %r4, %r5, %r6}, [%at1]; st.global.b32 [%d0], GAP;",
        "%r5",
        "%r6",
    ),
    "past shared memory": ("out of bounds: .* of shared memory", "st.shared.b32 [%r2+GAP], %t;", "0", "4"),
    "past shared memory by a generic address": (
        "out of bounds: .* of shared memory",
        "cvt.u64.u32 %d1, %r2; cvta.shared.u64 %d1, %d1; ld.b32 %r3, [%d1+GAP];",
        "0",
        "4",
    ),
    "past local memory": ("of local memory", ".local .align 4 .b8 own[8]; st.local.b32 [own+GAP], %t;", "4", "8"),
    "a misaligned vector": ("misaligned: it loads 16", "ld.global.v4.b32 {%r3, %r4, %r5, %r6}, [%at0+GAP];", "16", "8"),
    "a misaligned shared word": ("misaligned", "ld.shared.b32 %r3, [tile+GAP];", "4", "2"),
    "a read after a write": (
        "a race in shared memory: it loads byte 252, which thread 63 wrote",
        "st.shared.b32 [%r2], %t; GAP ld.shared.b32 %r3, [tile+252];",
        "bar.sync 0;",
        "",
    ),
    "a write after a read by another warp": (
        "a race in shared memory: it stores byte 0, which thread 32 read",
        "xor.b32 %r4, %r2, 128; setp.lt.u32 %p0, %t, 32;"
        "@!%p0 ld.shared.b32 %r3, [%r4]; GAP @%p0 st.shared.b32 [%r2], 1;",
        "bar.sync 0;",
        "",
    ),
    "a write by the last of several readers": (
        "a race in shared memory: it stores byte 0, which other threads read",
        "ld.shared.b32 %r3, [tile]; setp.eq.u32 %p0, %t, 31; GAP @%p0 st.shared.b32 [tile], 1;",
        "bar.sync 0;",
        "",
    ),
    "two writes of one byte": (
        "a race in shared memory: it stores",
        "shr.u32 %r4, %t, GAP; mov.u32 %r5, tile; add.u32 %r4, %r4, %r5; st.shared.b8 [%r4], %t;",
        "0",
        "1",
    ),
    "a read among atomic sums": (
        "a race",
        "atom.shared.add.u32 %r3, [tile], 1; GAP ld.shared.b32 %r3, [tile];",
        "bar.sync 0;",
        "",
    ),
    "a matrix that one thread wrote": (
        "a race",
        "setp.lt.u32 %p0, %t, 32; @!%p0 bra END; setp.eq.u32 %p1, %t, 0; @%p1 st.shared.b32 [tile+GAP], 1;"
        "shl.b32 %r4, %r2, 2; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [%r4]; END:",
        "128",
        "0",
    ),
    "a barrier that a thread leaves out": (
        "not all threads reach a barrier: thread 63 ",
        "setp.ge.u32 %p0, %t, GAP; @%p0 bra END; bar.sync 0; END:",
        "64",
        "63",
    ),
    "two barriers in place of one": (
        "not all threads reach a barrier: thread 32 ",
        "setp.ge.u32 %p0, %t, GAP; @%p0 bra OTHER; bar.sync 0; ret; OTHER: bar.sync 0;",
        "64",
        "32",
    ),
    "a shuffle that a thread leaves out": (
        "not all threads reach an instruction of the whole warp: thread 31 ",
        f"setp.ge.u32 %p0, %t, GAP; @%p0 bra END; {SHUFFLE}, -1; END:",
        "32",
        "31",
    ),
    "a shuffle outside its mask": (
        "a thread is not in the mask",
        f"setp.lt.u32 %p0, %t, GAP; @%p0 {SHUFFLE}, 0xFFFF;",
        "16",
        "17",
    ),
    "a product of half a warp": ("of the whole warp: thread 16 ", f"setp.lt.u32 %p0, %t, GAP; @%p0 {MMA}", "32", "16"),
    "a trap": ("it traps", "setp.eq.u32 %p0, %t, GAP; @%p0 trap;", "64", "5"),
}


@pytest.fixture
def run():
    with process() as launch:
        yield launch


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_breaks_its_rule_and_faults(run, name):
    rule, body, *fillings = MISTAKES[name]
    texts = (module(OWN_WORDS + body.replace("GAP", each), 2, TILE) for each in fillings)
    right, wrong = (run(text, 256, 12, threads=64) for text in texts)
    assert (right.status, right.rules) == (0, "")
    assert wrong.status == ILLEGAL_ADDRESS
    assert re.search(rule, wrong.rules), wrong.rules
    path, line = re.search(r" at (\S+\.ptx):(\d+)\)", wrong.rules).groups()
    assert OWN_WORDS in Path(path).read_text().splitlines()[int(line) - 1]


def test_a_launch_says_how_much_dynamic_shared_memory_there_is(run):
    before = TILE + ".extern .shared .align 16 .b8 more[];"
    body = "st.shared.b32 [tile+252], 1; st.shared.b32 [more], 2; st.shared.b32 [more+60], 3;"
    text = module(body + "ld.shared.b32 %r3, [tile+252]; st.global.b32 [%at0], %r3;", 1, before)
    assert run(text, np.zeros(1, "u4"), threads=1, shared=64).arrays[0] == 1
    assert "not allowed so much shared memory" in run(text, 4, threads=1, shared=48 << 10).rules
    assert "out of bounds" in run(text, 4, threads=1, shared=60).rules


def test_fresh_memory_is_a_nan_of_every_type_in_every_block(run):
    body = """.local .align 8 .b8 own[8];
        mad.wide.u32 %d0, %i, 16, %at0;
        ld.shared.b64 %d1, [tile]; ld.local.b64 %d2, [own]; st.global.v2.b64 [%d0], {%d1, %d2};
        st.shared.b64 [tile], 0; st.local.b64 [own], 0;"""
    seen, fresh = run(module(body, 2, TILE), np.zeros(32, "u1"), 32, blocks=2, threads=1).arrays
    for dtype in np.float16, ml_dtypes.bfloat16, np.float32, np.float64:
        assert np.isnan(seen.view(dtype)).all() and np.isnan(fresh.view(dtype)).all()


@pytest.mark.parametrize(
    "instruction",
    [
        "wgmma.fence.sync.aligned",
        "bar.warp.sync -1",
        "add.sat.s32 %r3, %t, %t",
        "cvt.rn.satfinite.e4m3x2.f32 %h0, %t, %t",
    ],
)
def test_an_unknown_instruction_is_refused_by_name(run, instruction):
    outcome = run(module(f"{instruction};"), 4)
    assert outcome.status == INVALID_PTX
    assert f"line 9: the instruction {instruction.split()[0]} is unknown" in outcome.rules


def test_the_counts(run):
    body = f"""mad.wide.u32 %d0, %i, 16, %at0; setp.lt.u32 %p0, %t, 5;
        ld.global.nc.v4.f32 {{%r3, %r4, %r5, %r6}}, [%d0]; ld.b64 %d1, [%d0]; @%p0 ld.global.u8 %h0, [%d0];
        ld.shared.b32 %r7, [tile]; st.global.v2.b32 [%d0], {{%r3, %r4}};
        fma.rn.f32 %r3, %r3, %r4, %r5; @%p0 fma.rn.f16x2 %r3, %r3, %r4, %r5; mul.f32 %r3, %r3, %r3; {MMA}"""
    (launch,) = run(module(body, 1, TILE), 192 * 16, blocks=3, threads=64).launches
    loaded = {1: 3 * 5, 2: 0, 4: 0, 8: 192 * 8, 16: 192 * 16}
    assert launch == ("k", loaded, 192 * 8, 192 + 3 * 5 * 2, 192, 6 * 16 * 8 * 8)


@pytest.mark.parametrize(
    ("dependencies", "turns"),
    [([[], [], []], [2, 1, 0]), ([[], [0], [1]], [0, 1, 2]), ([[], [0], [0], [1, 2], []], [1, 3, 2, 4, 0])],
)
def test_only_its_dependencies_order_a_graph(run, dependencies, turns):
    text = module("atom.global.add.u32 %r3, [%at0], 1; st.global.b32 [%at1], %r3;", 2)
    outcome = run(text, np.zeros(1, "u4"), np.zeros(len(turns), "u4"), submit=launch_graph, dependencies=dependencies)
    assert outcome.arrays[1].tolist() == turns


@pytest.mark.parametrize(("size", "status"), [(8, 0), (0, 1)])
def test_a_rule_fails_the_command_although_its_error_is_ignored(size, status):
    code = f"""if 1:
        from ctypes import *
        cuda, handle = CDLL("libcuda.so.1"), c_void_p()
        cuda.cuDevicePrimaryCtxRetain(byref(handle), 0), cuda.cuCtxSetCurrent(handle)
        cuda.cuMemAlloc(byref(handle), c_size_t({size}))"""
    command = [sys.executable, ROOT / "scripts/on_standin.py", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status
    assert ("These rules were broken:\ncuMemAlloc: the size is 0" in done.stderr) == bool(status)
