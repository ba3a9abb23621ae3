"""Attention leaves out the keys that a mask rules out, and no result shows it."""

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver.recipes import Machine, Recipe

from onnx_support import Net, prepared, reference

pytestmark = pytest.mark.needs_compiler

LOWEST = np.finfo(np.float32).min


def patterns(queries, keys, random):
    """Which keys each query may see."""
    query, key = np.ogrid[keys - queries : keys, :keys]
    yield query >= key
    yield abs(query - key) < 20
    yield (abs(query - key) < 9) | (key < 2)
    yield (query >= key) & (key > keys // 2)  # padded on the left, so that some queries see nothing
    yield (key < keys // 3) | (query < -keys)
    yield (query // 40 + key // 48) % 3 == 1
    yield random.random((queries, keys)) < 0.004
    yield (query < -keys)[:, :1]


@pytest.mark.parametrize("machine", [Machine(16, 32), pytest.param(Machine(8, 16), marks=pytest.mark.slow)])
def test_masks(machine):
    net, random, recipe = Net(), np.random.default_rng(0), Recipe("test", (), True, machine)
    q, k, v = net.input(2, "n", 12), net.input(2, "m", 12), net.input(2, "m", 20)
    transposed, added, allowed = net.input(2, 12, "m"), net.input("rows", "keys"), net.input("rows", "keys", dtype=bool)
    padding = net.input(2, 1, "m")
    scores = [net.MatMul(net.Mul(q, scale), net.Transpose(k, perm=[0, 2, 1])) for scale in (0.25, 0.5, 0.125)]
    adjusted = [
        net.Add(scores[0], added),
        net.Add(net.Where(allowed, net.Div(scores[1], -2.0), -np.inf), padding),
        net.Add(scores[2], padding),
        net.Add(net.Add(net.MatMul(q, transposed), added), net.Mul(added, 0.5)),
    ]
    source = net.model([net.MatMul(net.Softmax(each), v) for each in adjusted])
    assert prepared(source, recipe)[0] == ["attention"] * 4
    program = srt.load(build(source.SerializeToString(), resolve_target("local-task"), recipe=recipe))
    peer = reference(source.SerializeToString())

    def compare(feed, tolerance=2e-5):
        for at, (got, expected) in enumerate(zip(program(**feed), peer.run(None, feed), strict=True)):
            np.testing.assert_allclose(got.numpy(), expected, rtol=0, atol=tolerance, err_msg=f"result {at}")

    for queries, keys in ((300, 300), (37, 277), (70, 50), (1, 2)):
        feed = net.feed({"n": queries, "m": keys, "rows": 1, "keys": 1})
        feed[padding] = np.where(np.arange(keys) <= [[[keys]], [[keys // 2]]], 0, -1e4).astype(np.float32)
        for sees in patterns(queries, keys, random):
            for far in (-np.inf, LOWEST, -3.0):
                compare(feed | {allowed: sees, added: np.where(sees, 0, far).astype(np.float32)})

    # A hidden key that is large enough outweighs its mask, and one that is not finite reaches every result.
    feed = net.feed({"n": 100, "m": 200, "rows": 1, "keys": 1})
    sees = np.broadcast_to(np.arange(200) < 60, (100, 200))
    feed |= {allowed: sees, added: np.where(sees, 0, -500).astype(np.float32)}
    for name, extreme in ((k, 1e7), (transposed, 1e7), (k, np.nan), (v, np.nan), (v, np.inf), (added, np.nan)):
        changed = feed[name].copy()
        changed[(0, 3, 150) if name == transposed else (3, 150) if name == added else (1, 150, 3)] = extreme
        compare(feed | {name: changed}, tolerance=1e-3)
