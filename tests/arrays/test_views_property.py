"""Random chains of views, then read, written and passed to a program. NumPy takes the same steps."""

import random

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from shortrt.arrays import copying_routes
from shortrt.arrays.kernels.launching import find_kernels
from shortrt.hal.device import backend_of

DTYPES = [np.uint8, np.bool_, ml_dtypes.bfloat16, np.int16, np.float32, np.int64, np.complex64, np.complex128]

PROGRAM = """
func.func @twice(%x: tensor<?x?xi32>) -> tensor<?x?xi32> {
  %y = arith.addi %x, %x : tensor<?x?xi32>
  return %y : tensor<?x?xi32>
}
func.func @add_to(%x: tensor<?x?xi32> {iree.abi.output = 0 : index}, %y: tensor<?x?xi32>) -> tensor<?x?xi32> {
  %sum = arith.addi %x, %y : tensor<?x?xi32>
  return %sum : tensor<?x?xi32>
}
"""


@pytest.fixture(params=["kernels", "no kernels"])
def either_route(request, device, monkeypatch):
    """Small copies use a kernel only if it is at hand, so settle which it is. A CPU would leave them to NumPy."""
    kernels = find_kernels(backend_of(device), may_compile=True) if request.param == "kernels" else None
    assert (kernels is not None) == (request.param == "kernels")
    monkeypatch.setattr(copying_routes, "find_kernels", lambda *_, **__: kernels)
    monkeypatch.setattr(copying_routes, "quicker_kernel", lambda *_: "workers")


def parent(rng, device, dtype):
    shape = [rng.choice([1, 2, 3, 4, 6, 12, 18]) for _ in range(rng.randint(1, 3))]
    host = np.random.default_rng(rng.getrandbits(32)).integers(0, 2 if dtype is np.bool_ else 100, shape).astype(dtype)
    return srt.asarray(host, device=device), host


def random_key(rng, shape):
    key = []
    for size in shape:
        key += [None] * (rng.random() < 0.1)
        bounds = [rng.choice([None, None, None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        index = rng.randrange(-size, size) if size else slice(None)
        key.append(rng.choices([slice(*bounds, rng.choice([1, -1, 2, -3])), slice(None), index], [4, 4, 1])[0])
    cut = rng.randint(0, len(key))
    return (*key[:cut], ...) if rng.random() < 0.3 else (*key, ...)


def chain(rng, x, a, *, writable, bitcast=True):
    for _ in range(rng.randint(1, 5)):
        match rng.choice(["index", "index", "transpose", "T", "reshape", "squeeze", "expand", "broadcast", "bitcast"]):
            case "index":
                key = random_key(rng, a.shape)
                x, a = x[key], a[key]
            case "transpose":
                order = rng.sample(range(a.ndim), a.ndim)
                x, a = x.transpose(order), a.transpose(order)
            case "T":
                x, a = x.T, a.T
            case "reshape":
                shape = (rng.choice([n for n in (1, 2, 3, 4) if a.size % n == 0]), -1)
                try:
                    a = a.reshape(shape, copy=False)
                except ValueError:
                    with pytest.raises(ValueError):
                        x.reshape(shape)
                else:
                    x = x.reshape(shape)
            case "squeeze":
                x, a = x.squeeze(), a.squeeze()
            case "expand":
                axis = rng.randint(-a.ndim - 1, a.ndim)
                x, a = x.expand_dims(axis), np.expand_dims(a, axis)
            case "broadcast" if not writable:
                shape = (2, *(3 if n == 1 else n for n in a.shape))
                x, a = x.broadcast_to(shape), np.broadcast_to(a, shape)
            case "bitcast" if bitcast and a.ndim and a.size and a.strides[-1] == a.itemsize:
                x, a = x.bitcast(np.uint8), a.view(np.uint8)
    assert (x.shape, x.dtype, x.is_contiguous) == (a.shape, a.dtype, a.flags.c_contiguous)
    return x, a


def same(x, a):
    got = x.numpy()
    assert (got.shape, got.dtype, got.flags.c_contiguous) == (a.shape, a.dtype, True)
    assert got.tobytes() == a.tobytes()


@pytest.mark.parametrize("seed", range(2))
def test_reading(device, either_route, seed):
    rng = random.Random(seed)
    for _ in range(100):
        x, a = chain(rng, *parent(rng, device, rng.choice(DTYPES)), writable=False)
        same(x, a)
        same(x.contiguous(), a)


@pytest.mark.parametrize("seed", range(2))
def test_writing_changes_the_view_and_nothing_else(device, either_route, seed):
    rng = random.Random(seed)
    for _ in range(150):
        whole, host = parent(rng, device, rng.choice(DTYPES))
        x, a = chain(rng, whole, host, writable=True)
        shape = [n if rng.random() < 0.8 else 1 for n in a.shape[rng.choice([0, 0, 1]) :]]
        values = np.random.default_rng(seed).integers(0, 100, shape[::-1]).astype(a.dtype)
        flips = (*(slice(None, None, rng.choice([1, -1])) for _ in a.shape), ...)
        scalar = a.dtype.type(1)
        ours, theirs = rng.choice(
            [
                (scalar, scalar),
                (values.T, values.T),
                (srt.asarray(values, device=device).T, values.T),
                (x[flips], a[flips]),
            ]
        )
        x[...], a[...] = ours, theirs.copy()
        same(whole, host)


def test_passing_to_a_program(device, either_route):
    program, rng, passed = srt.loads(PROGRAM, device), random.Random(0), 0
    while passed < 60:
        whole, host = parent(rng, device, np.int32)
        writable = rng.random() < 0.7
        x, a = chain(rng, whole, host, writable=writable, bitcast=False)
        if a.ndim != 2 or not a.size:
            continue
        passed += 1
        same(program.twice(x)[::-1].T.contiguous(), 2 * a[::-1].T)
        if writable:
            program.add_to(x, x[::-1])
            a += a[::-1].copy()
        same(whole, host)
