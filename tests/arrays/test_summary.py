import math

import numpy as np
import pytest

import shortrt as srt
from shortrt.arrays.summary import summarize
from shortrt.dtypes import TO_MLIR
from shortrt.layout.chunks import CHUNK


def test_matches_numpy_over_the_finite_values(device):
    a = np.random.default_rng(0).normal(1000, 0.5, (5, CHUNK // 2)).astype(np.float32)
    a[1, :3], a[4, -2:], a[2, :7] = np.nan, [np.inf, -np.inf], 0
    summary, finite = srt.asarray(a, device=device).summary(), a[np.isfinite(a)].astype(np.float64)
    assert (summary.nans, summary.infs, summary.zeros, summary.size) == (3, 2, 7, a.size)
    assert (summary.min, summary.max) == (finite.min(), finite.max())
    assert (summary.mean, summary.std) == pytest.approx((finite.mean(), finite.std()), rel=1e-12)


def test_a_view_counts_only_its_own_elements(device):
    summary = srt.asarray(np.arange(12).reshape(3, 4), device=device)[1:, ::-2].summary()
    assert str(summary) == "min=5 max=11 mean=8 std=2.23607 nans=0 infs=0 zeros=0"


@pytest.mark.parametrize("dtype", TO_MLIR, ids=str)
def test_every_dtype(dtype):
    summary = srt.asarray(np.ones((CHUNK // 3 + 2, 3), dtype)).summary()
    assert (summary.min, summary.max, summary.mean, summary.std) == (1, 1, 1, 0)


def test_extremes():
    assert summarize(np.array([2**64 - 1], np.uint64)).max == 2**64 - 1
    huge = summarize(np.repeat([1e308, -1e308], CHUNK))
    assert (huge.mean, huge.std) == pytest.approx((0, 1e308))
    assert summarize(np.array([1e-200, 3e-200])).std == pytest.approx(1e-200, rel=1e-12, abs=0)
    assert summarize(np.array([3 + 4j, complex(np.inf, np.nan)])) == summarize(np.array([5, np.nan]))


@pytest.mark.parametrize("values", [[], [np.nan, np.inf]])
def test_with_no_finite_value(values):
    summary = summarize(np.array(values))
    assert all(map(math.isnan, (summary.min, summary.max, summary.mean, summary.std)))
    assert summary.nans + summary.infs == len(values)
