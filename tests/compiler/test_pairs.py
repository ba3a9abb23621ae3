"""Products in pairs are as exact as plain ones, whatever the numbers. The oracle is NumPy in float64."""

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.recipes import Machine, Recipe

from onnx_support import Net, reference

pytestmark = pytest.mark.needs_compiler

RECIPE = Recipe("test", (), True, Machine(16, 32, rows_per_block=24, adders=True))
DEPTH, COLUMNS = 203, 210
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def powers_of_ten(*shape):
    return np.float32(10) ** RANDOM.uniform(-6, 6, shape).astype(np.float32)


FEATURES = powers_of_ten(DEPTH)
WEIGHTS = {
    "normal": normal(DEPTH, COLUMNS),
    "positive": abs(normal(DEPTH, COLUMNS)) + 1,
    "columns of any size": normal(DEPTH, COLUMNS) * powers_of_ten(COLUMNS),
    "features of any size": normal(DEPTH, COLUMNS) / FEATURES[:, None],
    "each of any size": normal(DEPTH, COLUMNS) * powers_of_ten(DEPTH, COLUMNS),
    "blocks": normal(DEPTH, COLUMNS) * ((np.arange(DEPTH) < 40)[:, None] == (np.arange(COLUMNS) % 2 == 0)),
    "dead features": normal(DEPTH, COLUMNS) * (np.arange(DEPTH) > 2)[:, None],
    "one is infinite": np.where(np.arange(DEPTH * COLUMNS).reshape(DEPTH, -1) == 5, np.inf, normal(DEPTH, COLUMNS)),
    "whole": RANDOM.choice([-90, -70, 50, 127], (DEPTH, COLUMNS)).astype(np.float32),
}


def compiled(net, results):
    source = net.model(results).SerializeToString()
    return source, build(source, resolve_target("local-task"), recipe=RECIPE)


@pytest.fixture(scope="module")
def products():
    net = Net()
    x = net.input("n", DEPTH)
    program = srt.load(compiled(net, [net.MatMul(x, each) for each in WEIGHTS.values()])[1])
    return lambda x: {name: y.numpy() for name, y in zip(WEIGHTS, program(x), strict=True)}


def rows():
    def with_first(count, value):
        return np.where(np.arange(DEPTH) < count, value * normal(9, DEPTH), normal(9, DEPTH))

    kinds = [normal(9, DEPTH) * scale for scale in (1, 0, 1e-22, 1e-12, 1e12, 1e24, FEATURES, powers_of_ten(9, DEPTH))]
    kinds += [np.maximum(normal(9, DEPTH), 0), normal(9, DEPTH) + 100, np.eye(9, DEPTH)]
    kinds += [with_first(count, value) for count in (1, 3, 40) for value in (30, 1e7)]
    kinds += [with_first(1, np.nan), with_first(1, np.inf)]
    return RANDOM.permutation(np.concatenate(kinds)).astype(np.float32)


def test_errors_are_small_beside_the_terms_of_each_result(products):
    x = rows()
    for name, got in products(x).items():
        with np.errstate(invalid="ignore"):
            expected, terms = x.astype(float) @ WEIGHTS[name], abs(x.astype(float)) @ abs(WEIGHTS[name])
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(got[~is_finite], expected[~is_finite], err_msg=name)
        assert (abs(got[is_finite] - expected[is_finite]) <= 3e-6 * terms[is_finite]).all(), name


def test_ordinary_numbers_are_paired_and_lose_no_digits_by_it(products):
    x, weights = np.maximum(normal(64, DEPTH), 0), WEIGHTS["normal"]
    in_order = np.zeros((64, COLUMNS), np.float32)
    for feature in range(DEPTH):
        in_order = (in_order + x[:, feature, None].astype(float) * weights[feature]).astype(np.float32)
    got, exact = products(x)["normal"], x.astype(float) @ weights
    assert np.mean(got != in_order) > 0.5
    assert np.std(got - exact) < 2 * np.std(in_order - exact)


def test_a_row_does_not_depend_on_the_others(products):
    x = rows()
    together = products(x)["normal"]
    for at in range(0, len(x), 5):
        np.testing.assert_array_equal(products(x[at : at + 1])["normal"][0], together[at])


def test_whole_numbers_are_exact(products):
    x = RANDOM.integers(-255, 256, (40, DEPTH))
    np.testing.assert_array_equal(products(x.astype(np.float32))["whole"], x @ WEIGHTS["whole"].astype(int))


def test_blocks_of_rows_and_windows_on_any_number_of_workers():
    net = Net()
    dense = net.Relu(net.Add(net.MatMul(net.input("n", 700), net.weights(700, 230)), net.weights(230)))
    strided = net.Conv(net.input(1, 45, "n", 7), net.weights(200, 45, 3, 3), strides=[2, 2], pads=[1] * 4)
    few_weights = net.Conv(net.input(1, 13, "n", 9), net.weights(192, 13, 3, 3), strides=[2, 2])
    source, path = compiled(net, [dense, strided, few_weights])
    for workers, count in ((1, 3), (2, 31), (5, 100), (2, 333)):
        feed = net.feed({"n": count})
        results = srt.load(path, srt.device(workers=workers))(**feed)
        for got, expected in zip(results, reference(source).run(None, feed), strict=True):
            np.testing.assert_allclose(got.numpy(), expected, rtol=1e-4, atol=2e-5)
