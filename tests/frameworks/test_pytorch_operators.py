"""PyTorch's operators on edge values, against eager PyTorch."""

import collections
import itertools
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler.driver import provenance

torch = pytest.importorskip("torch")
F, AUTO = torch.nn.functional, torch.export.Dim.AUTO
pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]

SCRIPT = Path(__file__).parents[2] / "scripts" / "torch_operators.py"
SAMPLE = [
    "addmm", "aminmax", "argmax", "atan2", "cummax", "cumprod", "diagonal", "erfc", "logaddexp",
    "logcumsumexp", "nanmean", "nn.functional.grid_sample", "nn.functional.multilabel_margin_loss",
    "lerp", "nn.functional.conv_transpose1d", "nn.functional.multi_margin_loss", "scatter_reduce.amax", "sign",
    "signbit", "cdist",
]  # fmt: skip


def test_a_sample_of_operators_and_all_extra_calls():
    command = [sys.executable, SCRIPT, *SAMPLE, "--extras", "--all", "--calls=1", "--dtypes=float32", "--pack=100"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    outcomes = collections.Counter(line.partition(":")[0] for line in done.stdout.splitlines())
    assert (done.returncode, outcomes["wrong"], outcomes["refused"]) == (0, 0, 0), done.stdout + done.stderr
    assert outcomes["right"] >= 50


def test_arithmetic_on_sizes_rounds_as_in_python():
    class Cut(torch.nn.Module):
        def forward(self, x):
            length = x.shape[0]
            return x[: math.floor(length * 0.29)], x[: -(-length // 7)], x[None].repeat_interleave(length, 0)

    program = srt.load(Cut().eval(), example=(torch.ones(40),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    x = torch.arange(100.0)
    for ours, theirs in zip(program(x), Cut()(x), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_masked_rows_give_zeros_and_a_nan_stays_on_the_attention_kernel():
    class Attend(torch.nn.Module):
        def forward(self, query, key, mask):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(query, key, key, mask), attend(query[:, :, :2], key, key, mask[:, :, :2])

    torch.manual_seed(0)
    query, key = torch.randn(2, 3, 2, 150, 8)
    mask = torch.ones(3, 1, 150, 150, dtype=torch.bool).tril()
    path = srt.compile(Attend().eval(), example=(query, key, mask))
    assert provenance.read(path.read_bytes()).kernels == {"attention": 2}
    mask[1, :, :, :140] = False  # left padding, past the first block of keys
    key[2, 0, 0, 0] = torch.nan
    for ours, theirs in zip(srt.load(path)(query, key, mask), Attend()(query, key, mask), strict=True):
        assert not theirs[1, :, :140].any() and theirs[2, 0].isnan().all()
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_adaptive_pools_take_any_size():
    class Pools(torch.nn.Module):
        def forward(self, x):
            averages = F.adaptive_avg_pool1d(x[0, 0], 4), F.adaptive_avg_pool3d(x, (2, 3, x.shape[-1] // 2 + 1))
            largest = F.adaptive_max_pool1d(x[0, 0], 1), F.adaptive_max_pool3d(x, 2)
            return *averages, *largest, *F.adaptive_max_pool2d(x[0].round(), (3, 5), return_indices=True)

    torch.manual_seed(0)
    axes = ({2: AUTO, 3: AUTO},)
    program = srt.load(Pools().eval(), example=(torch.randn(2, 3, 12, 20),), dynamic_shapes=axes, check=False)
    for size in [(12, 20), (13, 7), (2, 3), (40, 31)]:
        x = torch.randn(2, 3, *size)
        x[0, 0, 1, 1] = torch.inf
        for ours, theirs in zip(program(x), Pools()(x), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


def test_bags_of_any_number_load(run_python):
    """In a process of its own, since eager PyTorch crashes on indices without a bag, and a load tries small sizes."""
    done = run_python(
        """
        import shortrt as srt, torch
        net, axes = torch.nn.EmbeddingBag(9, 4, padding_idx=0).eval(), ({0: torch.export.Dim.AUTO},) * 2
        program = srt.load(net, example=(torch.arange(6), torch.tensor([0, 2])), dynamic_shapes=axes)
        given = torch.arange(9), torch.tensor([0, 4, 4])
        torch.testing.assert_close(torch.from_dlpack(program(*given)), net(*given))
        """,
        600,
    )
    assert done.returncode == 0, done.stderr


# Each takes a matrix of 4 by 4, and 4 integers.
MAY_RAISE = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "index_select": lambda x, i: x.index_select(1, i),
    "part of a lookup": lambda x, i: x[i][0],
    "lookup in one row": lambda x, i: x[:1][i - i[0]],
    "gather": lambda x, i: x.gather(0, i[None]),
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 0),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x, i, x[0].abs()),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i, ignore_index=4),
    "smoothed": lambda x, i: F.cross_entropy(x, i, ignore_index=-1, label_smoothing=0.1),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "scatter": lambda x, i: x.scatter(0, i[None], 7.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "mean"),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1].expand(4, 4)),
    "index_fill": lambda x, i: x.index_fill(1, i, 7.0),
    "index_put": lambda x, i: x.index_put((i,), x, accumulate=True),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :2], i[None, 2:], 2),
    "floor_divide": lambda x, i: 7 // i,
    "remainder": lambda x, i: (i + 5) % i,
    "fmod": lambda x, i: (i + 5).fmod(i),
    "division that is not chosen": lambda x, i: torch.where(i != 0, i.div(i, rounding_mode="trunc"), 0),
    "true division": lambda x, i: 7 / i,
}


def test_a_call_raises_just_where_eager_raises():
    class Each(torch.nn.Module):
        def forward(self, x, indices):
            return [function(x, i) for function, i in zip(MAY_RAISE.values(), indices, strict=True)]

    torch.manual_seed(0)
    x, fine = torch.randn(4, 4), [torch.tensor([1, 1, 1, 1])] * len(MAY_RAISE)
    program, wrong = srt.load(Each().eval(), example=(x, fine), check=False), []
    for (at, (name, function)), last in itertools.product(enumerate(MAY_RAISE.items()), (0, 3, 4, -1, -4, -5, -100)):
        i = torch.tensor([1, 1, 2 if "one row" not in name else 1, last])
        try:
            theirs = function(x, i)
        except (IndexError, RuntimeError):
            theirs = None
        try:
            ours = program(x, [*fine[:at], i, *fine[at + 1 :]])[at].numpy()
        except srt.Error as error:
            assert re.search(r"(out of range|divided by zero) in \w+ \w", str(error))
            ours = None
        if (ours is None) != (theirs is None) or (ours is not None and not np.allclose(ours, theirs, atol=1e-5)):
            wrong.append((name, last))
    assert not wrong


def test_a_call_with_a_fault_changes_neither_state_nor_arguments(device):
    class Remember(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, cache, position, row):
            cache.index_copy_(0, position, row[None])
            self.total += row
            return self.total + cache.sum(0)

    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    net, wanted, row = Remember().eval(), torch.zeros(4, 3), torch.arange(1.0, 4)
    program = srt.load(net, device, example=(wanted, torch.tensor([0]), row))
    cache = srt.zeros((4, 3), np.float32, device=device)
    for position in (1, 4, -1, 2):
        given = torch.tensor([position]), row
        device.synchronize()
        if position in range(4):
            np.testing.assert_array_equal(program(srt.no_barrier(cache), *given), net(wanted, *given))
        else:
            with pytest.raises(srt.Error, match="an index is out of range"):
                program(srt.no_barrier(cache), *given).numpy()  # or else the cache would have the fault too
        np.testing.assert_array_equal(cache, wanted)


@pytest.mark.parametrize("descending", [False, True])
def test_a_stable_sort_keeps_ties_in_order(descending):
    class Sorts(torch.nn.Module):
        def forward(self, x):
            return *x.sort(stable=True, descending=descending), x.argsort(dim=0, descending=descending, stable=True)

    x = torch.randint(3, (40, 700), generator=torch.Generator().manual_seed(0)).float()
    x[::7, ::5], x[1::7, ::5] = torch.nan, -0.0
    for ours, theirs in zip(srt.load(Sorts().eval(), example=(x,))(x), Sorts()(x), strict=True):
        assert srt.compare(ours, theirs.numpy(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_within_a_16_bit_operator_keep_their_digits(device, dtype):
    class Net(torch.nn.Module):
        def forward(self, q, k, v, mask):
            scaled = torch.baddbmm(mask, q[0], k[0].mT, alpha=1 / 80)
            return F.scaled_dot_product_attention(q, k, v, mask).float(), scaled.float() / 1600

    torch.manual_seed(0)
    given = [(torch.randn(1, 2, 40, 80) + offset).to(dtype) for offset in (40, 40, 0)] + [torch.randn(40, 40).to(dtype)]
    results = srt.load(Net().eval(), device, example=tuple(given), check=False)(*given)
    for result, expected in zip(results, Net()(*(x.double() for x in given)), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, atol=0.03)
