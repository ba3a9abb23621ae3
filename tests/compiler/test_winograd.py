"""Convolutions that take fewer multiplications than they have taps, against ONNX Runtime."""

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.recipes import Machine, Recipe
from shortrt.kernels.layers.image import Window
from shortrt.kernels.layers.winograd.choosing import choose_tiling

from onnx_support import Net, prepared, reference

pytestmark = pytest.mark.needs_compiler

AVX512, AVX2, NEON = Machine(16, 32), Machine(8, 16), Machine(4, 32, winograd=2)
# The input's shape, the weights', the attributes and the last kernel.
CASES = [
    ((1, 64, 26, 27), (64, 64, 3, 3), {"pads": [1] * 4}, "winograd"),
    ((1, 64, 26, 27), (64, 32, 3, 3), {"pads": [1] * 4, "group": 2}, "winograd"),
    (("b", 41, "n", "m"), (37, 41, 3, 3), {"pads": [2, 3, 2, 1], "dilations": [2, 3]}, "winograd"),
    ((2, 40, 30, 9), (48, 40, 5, 3), {"pads": [2, 1, 2, 1], "strides": [1, 2]}, "winograd"),
    (("b", 48, "m"), (40, 48, 11), {"pads": [30, 0], "dilations": [3]}, "winograd"),
    ((1, 64, 90), (64, 64, 2), {"pads": [1, 1]}, "winograd"),
    ((1, 32, 5, 12, 11), (32, 32, 3, 3, 3), {"pads": [1] * 6}, "winograd"),
    ((2, 330, 61), (340, 330, 5), {}, "from_tiles"),
    ((1, 20, 9, 10), (24, 20, 3, 3), {"pads": [7] * 4, "dilations": [7, 7]}, "convolution"),  # mostly padding
]


@pytest.mark.parametrize("machine", [AVX512, *(pytest.param(each, marks=pytest.mark.slow) for each in (AVX2, NEON))])
def test_results_and_that_an_extreme_pixel_reaches_only_the_windows_that_cover_it(machine):
    net, random, recipe = Net(), np.random.default_rng(0), Recipe("test", (), True, machine)
    results = [net.Conv(net.input(*x), net.weights(*w), net.weights(w[0]), **options) for x, w, options, _ in CASES]
    source = net.model(results)
    if machine is AVX512:
        kernels = [name for name in prepared(source, recipe)[0] if name not in ("to_tiles", "dense")]
        assert sorted(kernels) == sorted(case[-1] for case in CASES)
    program = srt.load(build(source.SerializeToString(), resolve_target("local-task"), recipe=recipe))
    peer = reference(source.SerializeToString())
    for at, extreme in enumerate([1, -9999, 1e30, np.nan, np.inf] * 6):
        feed = net.feed([{"b": 2, "n": 23, "m": 50}, {"b": 1, "n": 1, "m": 3}, {"b": 1, "n": 8, "m": 13}][at % 3])
        for x in feed.values():
            x[0, 3, *(random.choice([0, size - 1, random.integers(size)]) for size in x.shape[2:])] = extreme
        for case, got, expected in zip(CASES, program(**feed), peer.run(None, feed), strict=True):
            pixel = abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(1, keepdims=True, initial=1)
            np.testing.assert_allclose(got.numpy() / pixel, expected / pixel, 0, 3e-5, err_msg=f"{case}, {extreme}")


def test_an_infinite_weight_meets_the_padding():
    net, weights = Net(), np.ones((16, 16, 3), np.float32)
    weights[0, 0, 0] = np.inf
    source = net.model([net.Conv(net.input(1, 16, 12), weights, pads=[20, 20], dilations=[20])]).SerializeToString()
    result = srt.loads(source, check=False)(np.ones((1, 16, 12), np.float32)).numpy()
    assert np.isnan(result[0, 0]).all() and (result[0, 1:] == 16).all()


def test_tiles_are_chosen_by_size():
    window = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    chosen = [choose_tiling(AVX512, window, [1, n, n, c], c) for n, c in ((56, 64), (7, 512), (2, 512), (56, 3))]
    assert [tiling and tiling[0].results for tiling in chosen] == [4, 2, None, None]
