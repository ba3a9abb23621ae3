"""PyTorch's operators on edge values, against eager PyTorch."""

import collections
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler.driver import provenance

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]

SCRIPT = Path(__file__).parents[2] / "scripts" / "torch_operators.py"
SAMPLE = [
    "addmm", "aminmax", "argmax", "atan2", "diagonal", "erfc", "logaddexp", "logcumsumexp", "nanmean",
    "nn.functional.grid_sample", "nn.functional.multilabel_margin_loss", "scatter_reduce.amax", "sign", "signbit",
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
