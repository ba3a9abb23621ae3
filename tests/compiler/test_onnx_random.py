"""Random operators: their distributions, and that nothing repeats unless it has a seed."""

import numpy as np
import pytest

import shortrt as srt

from onnx_support import parse

pytestmark = pytest.mark.needs_compiler

_MODEL = """(float[N, 100] chances, float[2, 4] logits)
    => (float[N, 100] a, float[N, 100] b, float[N, 100] normal, float16[20000] halves, bool[N, 100] coins,
        int32[2, 20000] classes, float[N, 100] dropped, float[3, 2] rows, float[5] seeded) {
    a = RandomUniformLike<low = 2.0, high = 4.0>(chances)
    b = RandomUniformLike<low = 2.0, high = 4.0>(chances)
    normal = RandomNormalLike<mean = 1.0, scale = 3.0>(chances)
    halves = RandomUniform<shape = [20000], dtype = 10>()
    coins = Bernoulli<dtype = 9>(chances)
    classes = Multinomial<sample_size = 20000>(logits)
    dropped = Dropout(chances, quarter, yes)
    rows = Loop(three, yes) <body = body (int64 round, bool on) => (bool still, float[2] row) {
        still = Identity(on)
        row = RandomUniform<shape = [2]>()
    }>
    seeded = RandomNormal<shape = [5], seed = 7.0>()
}"""


def test_distributions_and_what_repeats(device):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    model = parse(_MODEL, quarter=np.float32(0.25), yes=True, three=np.int64(3))
    program = srt.loads(model.SerializeToString(), device, check=False)
    assert list(program.functions) == ["main"] and len(program.main.signature.inputs) == 2
    shares = np.array([[0.1, 0, 0.6, 0.3], [0.5, 0.25, 0.25, 0]], np.float32)
    with np.errstate(divide="ignore"):
        arguments = np.full((400, 100), 0.2, np.float32), np.log(shares) + 90

    def draw(function):
        return [each.numpy() for each in function(*arguments)]

    first, second, other = draw(program), draw(program), draw(program.instance())
    a, b, normal, halves, coins, classes, dropped, rows, seeded = first
    # Each bound is more than six standard errors wide.
    assert a.min() >= 2 and a.max() <= 4 and halves.min() >= 0 and halves.max() < 1
    np.testing.assert_allclose(np.quantile(a, [0.1, 0.5, 0.9]), [2.2, 3, 3.8], atol=0.04)
    np.testing.assert_allclose(np.quantile(normal, [0.1587, 0.5, 0.8413]), [-2, 1, 4], atol=0.16)
    np.testing.assert_allclose([coins.mean(), (dropped == 0).mean(), halves.mean()], [0.2, 0.25, 0.5], atol=0.015)
    found = np.array([np.bincount(row, minlength=4) / row.size for row in classes])
    assert np.abs(found - shares).max() < 0.025 and not found[shares == 0].any()
    streams = [x.ravel() for x in (a, b, normal, second[0], other[0], np.roll(a, 1), np.roll(a, 1, 0))]
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 0.035
    assert len(np.unique(rows, axis=0)) == 3
    assert np.array_equal(seeded, other[-1]) and not np.array_equal(seeded, second[-1])

    command = srt.record(program, *arguments)
    assert not np.array_equal(draw(command)[0], draw(command)[0])
