import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from shortrt.layout.chunks import CHUNK


def test_agrees_with_numpy():
    generator = np.random.default_rng(0)
    pool = np.array([0, -0.0, 1, 1.0001, 1.1, -1, 1e-9, 1e308, -1e308, np.inf, -np.inf, np.nan])
    for _ in range(200):
        a, b = generator.choice(pool, (2, 3, 4))
        rtol, atol = generator.choice([0, 1e-3, 0.5], 2)
        with np.errstate(all="ignore"):
            close = np.isclose(a, b, rtol, atol, equal_nan=True)
        report = srt.compare(a, b, rtol=rtol, atol=atol)
        assert (bool(report), report.mismatches) == (close.all(), (~close).sum())
        assert report or not close[report.index]


def test_names_the_worst_element_across_pieces(device):
    expected = np.zeros((3, CHUNK), np.float32)
    actual = expected.copy()
    actual[0, 5], actual[2, 7], actual[2, 9] = 0.5, -2.1, 1
    report = srt.compare(srt.asarray(actual, device=device), np.asfortranarray(expected))
    assert str(report) == "3 of 786,432 elements differ; the worst is at index [2, 7]: got -2.1, expected 0.0"
    assert report.max_error == pytest.approx(2.1)


def test_nan_never_matches_a_number():
    for pair in ([[1e30, np.nan], [0, 1.0]], [[1e30, 1.0], [0, np.nan]]):
        report = srt.compare(*pair, atol=np.inf)
        assert (report.mismatches, report.index) == (1, (1,))
    assert srt.compare([np.nan], [np.nan])


def test_integers_are_exact_unless_told_otherwise():
    assert not srt.compare([2**62], [2**62 + 1])
    assert srt.compare([2**62], [2**62 + 1], atol=1)
    assert not srt.compare(np.array([2**64 - 1], np.uint64), [-1])
    assert srt.compare([-(2**63)], [2**63 - 1]).max_error == 2.0**64
    assert not srt.compare(np.uint8([0]), np.uint8([255]), atol=1)


def test_shapes_are_not_broadcast():
    report = srt.compare(np.ones((2, 1)), np.ones(2))
    assert (bool(report), report.mismatches, report.index) == (False, 2, None)
    assert str(report) == "shapes differ: got [2, 1], expected [2]"


def test_compares_by_value():
    values = np.array([1, 2, 4])
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ">f4", np.complex64):
        assert srt.compare(values.astype(dtype), values)
        assert srt.compare(values.astype(dtype), [1, 2, 5]).index == (2,)
    assert srt.compare(np.zeros((0, 2)), np.zeros((0, 2)))
    assert srt.compare(1.0, 2.0).index == ()


def test_bad_arguments():
    with pytest.raises(srt.ArgumentError, match="atol must be zero or more"):
        srt.compare([1], [1], atol=np.nan)
    with pytest.raises(srt.ArgumentError, match="<U1"):
        srt.compare(["a"], ["a"])
