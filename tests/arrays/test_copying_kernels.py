"""The copy kernels themselves, on raw bytes. All of the target is compared, so a stray write shows."""

import random

import numpy as np
import pytest

import shortrt as srt
from shortrt.arrays.kernels.launching import find_kernels
from shortrt.arrays.kernels.programs import copy_program
from shortrt.arrays.kernels.tables import LINE, PICKS, TRANSPOSE_BLOCKS, WIDTHS, cpu_launch
from shortrt.compiler import resolve_target
from shortrt.formats.vmfb.module import read_info
from shortrt.hal.device import backend_of
from shortrt.layout import Layout, extent
from shortrt.layout.plan import plan_copy


def check(device, target, source, width, to=0, start=0):
    """Copy between two layouts that count from the bytes `to` and `start`. Gives the plan."""
    sizes = [base + extent(layout)[1] * width + 3 for layout, base in ((target, to), (source, start))]
    hosts = [np.frombuffer(bytearray(np.random.default_rng(i).bytes(n)), np.uint8) for i, n in enumerate(sizes)]
    into, out_of = (srt.asarray(host, device=device) for host in hosts)
    to, start = to + target.offset * width, start + source.offset * width

    plan, skip_to, skip_start = plan_copy(target.shape, target.strides, source.strides, width)
    find_kernels(backend_of(device), may_compile=True).launch(
        plan, into.storage, to + skip_to, out_of.storage, start + skip_start
    )

    expected, values = (
        np.ndarray(layout.shape, f"V{width}", host, base, [stride * width for stride in layout.strides])
        for layout, host, base in zip((target, source), hosts, (to, start), strict=True)
    )
    expected[...] = values
    assert np.array_equal(into.numpy(), hosts[0]), (target, source, width, to, start)
    return plan


def scrambled(rng, shape):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, 1, -1, 2]) for _ in shape]
    parent = Layout([shape[axis] * abs(steps[axis]) + rng.choice([0, 0, 1]) for axis in order])
    view = parent.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return view.slice([0] * len(shape), shape)


@pytest.mark.parametrize("width", WIDTHS)
def test_random_layouts_at_any_alignment(device, width):
    rng = random.Random(width)
    for _ in range(40):
        shape = [rng.choice([1, 2, 3, 5, 8, 16, 17, 33]) for _ in range(rng.randint(0, 3))]
        source = scrambled(rng, [n if rng.random() < 0.9 else 1 for n in shape]).broadcast_to(shape)
        bases = [rng.choice([0, 0, 64, width, rng.randrange(130)]) for _ in range(2)]
        check(device, scrambled(rng, shape), source, width, *bases)


@pytest.mark.parametrize("width", TRANSPOSE_BLOCKS)
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 17, 31), (2, 259, 131), (1, 1030, 16)])
def test_transposes_with_ragged_blocks_and_tiles(device, width, shape):
    turned = Layout((shape[0], shape[2], shape[1])).transpose(0, 2, 1)
    for source in turned, turned[:, ::-1], turned[:, :, ::-1]:
        plan = check(device, Layout(shape), source, width, 8, 24)
        assert cpu_launch(plan).kernel == f"transpose{width}"


@pytest.mark.parametrize(("width", "step"), PICKS)
def test_close_elements_with_ragged_lines_and_tiles(device, width, step):
    line = LINE // width
    for count in line - 1, line, line + 1, 3 * line - 1, 64 * line + 1, 200 * line + 7:
        rows = Layout((3, count * abs(step) + 1))[:, 1:][:, ::step]
        channels = Layout((count, abs(step)))[:: -1 if step < 0 else 1].transpose()
        for source in rows, channels:
            plan = check(device, Layout((source.shape[0], count + 2))[:, 1:-1], source, width, 3, 5)
            assert (cpu_launch(plan).kernel == PICKS[width, step]) == (count >= line)


def test_nothing_is_read_beyond_the_ends_of_a_view(run_python):
    done = run_python("""
        import ctypes, mmap
        import numpy as np, shortrt as srt
        from shortrt.arrays.kernels.tables import PICKS

        size, page = 16 << 20, mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        inside = memory[page:-page]
        inside[:] = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
        for fence in memory[:page], memory[-page:]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
        for width, step in PICKS:
            host = inside.view(f"u{width}")
            x = srt.asarray(host, device="local-task", copy=False)
            for key in np.s_[::step], np.s_[(len(host) - 1) % abs(step) :: abs(step)]:
                assert np.array_equal(x[key].copy().numpy(), host[key])
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("run", [3, 12, 63, 64, 65, 127, 16384, 16385, 40001])
def test_runs_of_every_kind_of_length(device, run):
    check(device, Layout((7, run + 1))[:, 1:], Layout((7, run + 6))[::-1, 5:-1], 1)


def test_rank_13_that_does_not_coalesce(device):
    shape = (3, 2) * 6 + (2,)
    plan = check(device, Layout(shape), Layout(shape[::-1]).transpose(), 4)
    assert len(plan.shape) == 13


def test_more_elements_than_one_grid_has_threads(device):
    count = 65535 * 128 + 1000
    check(device, Layout(count), Layout(count)[::-1], 1)


@pytest.mark.needs_compiler
@pytest.mark.parametrize("chip", ["cuda:sm_90", "hip:gfx942", "vulkan:ampere"])
@pytest.mark.slow
def test_compiles_for_other_gpus(chip):
    program = copy_program(resolve_target(chip))
    exported = {function.name for function in read_info(memoryview(program.read_bytes()), chip).functions}
    assert exported >= {f"copy{width}" for width in WIDTHS}


def test_a_cache_hit_does_not_write_the_kernels_again(run_python):
    find_kernels(backend_of(srt.device("local-task")), may_compile=True)
    done = run_python("""
        import sys
        import shortrt as srt
        from shortrt.arrays.kernels.launching import find_kernels
        from shortrt.hal.device import backend_of

        assert find_kernels(backend_of(srt.device("local-task")), may_compile=False)
        assert "shortrt.kernels.language.values" not in sys.modules
    """)
    assert (done.returncode, done.stderr) == (0, "")
