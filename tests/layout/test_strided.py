"""Layout against NumPy. An array of its own offsets, put through the same steps, is the oracle."""

import pickle
import random
from itertools import product

import numpy as np
import pytest

from shortrt.layout import Layout, bitcast_layout, extent, splits_byte


def offsets(layout):
    result = np.full(layout.shape, layout.offset)
    for coords, stride in zip(np.indices(layout.shape, sparse=True), layout.strides, strict=True):
        result += coords * stride
    return result


def numbered(shape):
    return Layout(shape), np.arange(np.prod(shape, dtype=int)).reshape(shape)


def random_key(rng, rank):
    """Sometimes out of bounds, too long, or with two ellipses."""

    def bound():
        return rng.choice([None, None, rng.randint(-7, 7)])

    def item():
        piece = slice(bound(), bound(), rng.choice([None, 1, -1, 2, -2, 3, -5]))
        return rng.choices([piece, slice(None), rng.randint(-4, 3), np.int8(0), None, ...], [5, 3, 2, 1, 1, 1])[0]

    key = tuple(item() for _ in range(rng.randint(0, rank + 1)))
    return key[0] if len(key) == 1 else key


def random_factors(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [0, 2]))
        size //= shape[-1] or 1
    shape.insert(rng.randint(0, len(shape)), rng.choice([size, -1]))
    return tuple(shape)


def random_step(rng, a):
    """A step for a Layout, and the same for an ndarray."""
    axis = rng.randint(-a.ndim - 1, a.ndim)
    match rng.choice(["index", "index", "reshape", "transpose", "broadcast", "squeeze", "expand"]):
        case "index":
            key = random_key(rng, a.ndim)
            items = key if isinstance(key, tuple) else (key,)
            return lambda x: x[key], lambda x: x[items if ... in items else (*items, ...)]
        case "reshape":
            shape = random_factors(rng, a.size)
            return lambda x: x.reshape(shape), lambda x: x.reshape(shape, copy=False)
        case "transpose":
            order = [n - a.ndim * rng.randint(0, 1) for n in rng.sample(range(a.ndim), a.ndim)]
            axes = rng.choice([(), (order,), order, (order[1:],)])
            return (lambda x: x.transpose(*axes),) * 2
        case "broadcast":
            shape = (*[2] * rng.randint(0, 1), *(rng.randint(0, 3) if n < 3 else n for n in a.shape))
            return lambda x: x.broadcast_to(shape), lambda x: np.broadcast_to(x, shape)
        case "squeeze":
            axes = rng.choice([None, (axis,)])
            return (lambda x: x.squeeze(axes),) * 2
    axes = rng.choice([axis, (axis, -1)])
    return lambda x: x.expand_dims(axes), lambda x: np.expand_dims(x, axes)


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_match_numpy_in_results_and_in_errors(seed):
    rng = random.Random(seed)
    for _ in range(300):
        layout, a = numbered([rng.choice([1, 2, 3, 4, 4, 6]) for _ in range(rng.randint(0, 4))])
        for _ in range(6):
            ours, theirs = random_step(rng, a)
            try:
                a = theirs(a)
            except (IndexError, ValueError) as error:
                with pytest.raises(type(error)):
                    ours(layout)
                continue
            layout = ours(layout)
            assert layout.shape == a.shape and np.array_equal(offsets(layout), a)
            assert layout.size == a.size
            assert layout.is_contiguous == a.flags.c_contiguous
            assert extent(layout) == ((a.min(), a.max() + 1) if a.size else (0, 0))
            assert np.array_equal(offsets(layout.coalesce()).ravel(), a.ravel())


@pytest.mark.parametrize(
    ("layout", "cosize"),
    [
        (Layout(()), 1),
        (Layout((2, 3)), 6),
        (Layout((2, 3), (-10, 2), 10), 15),
        (Layout((4, 5), (0, 0)), 1),
        (Layout((3, 0), (100, 1), 7), 0),
    ],
)
def test_cosize(layout, cosize):
    assert layout.cosize == cosize


def test_printing():
    assert str(Layout((2, 3))) == "(2,3):(3,1)"
    assert str(Layout(())) == "():()"
    assert str(Layout((4, 6))[1:, ::-2]) == "(3,3):(6,-2)+11"
    assert eval(repr(Layout((3,), (-2,), 4))) == Layout((3,), (-2,), 4)


def test_equality_is_that_of_the_offset_map():
    assert len({Layout((2, 1, 3), (3, 99, 1)), Layout((2, 1, 3)), Layout((2, 3))[:, None]}) == 1
    assert len({Layout((0, 3), (5, 7), 2), Layout((0, 3))}) == 1
    different = [Layout((2, 3)), Layout((2, 3), offset=1), Layout((2, 3), (1, 2)), Layout(6), Layout((0, 3)), Layout(0)]
    assert all((a == b) == (a is b) for a, b in product(different, repeat=2))


def test_is_immutable_and_pickles():
    layout = Layout((2, 3), (1, -2), 4)
    for name in "shape", "strides", "offset":
        with pytest.raises(AttributeError):
            setattr(layout, name, getattr(layout, name))
    assert pickle.loads(pickle.dumps(layout)) == layout


def test_coalesce():
    assert str(Layout((2, 1, 3, 4)).coalesce()) == "(24):(1)"
    assert str(Layout((2, 3, 4))[::-1, ::-1, ::-1].coalesce()) == "(24):(-1)+23"
    assert str(Layout((2, 3, 8))[..., :4].coalesce()) == "(6,4):(8,1)"
    assert str(Layout(5).broadcast_to((2, 3, 5)).coalesce()) == "(6,5):(0,1)"


@pytest.mark.parametrize(("shape", "new"), [((0, 3), (0, -1)), (6, (-2, -3)), (6, (-1, -1)), (6, (4, -1)), (6, ())])
def test_bad_reshapes(shape, new):
    with pytest.raises(ValueError, match="shape"):
        Layout(shape).reshape(new)


def test_reshape_that_would_copy_names_the_fix():
    with pytest.raises(ValueError, match=r"\(3,2\):\(1,3\).*\.contiguous\(\)"):
        Layout((2, 3)).transpose().reshape(6)


def test_slice():
    layout = Layout((4, 6))[::-1]
    assert layout.slice((1, 2), (2, -1)) == layout[1:3, 2:]
    assert layout.slice((4, 0), (-1, 6)).shape == (0, 6)
    assert Layout(()).slice((), ()) == Layout(())
    for base, shape in [((-1, 0), (1, 1)), ((-1, 0), (-1, 1)), ((3, 0), (2, 1)), ((0, 7), (1, -1))]:
        with pytest.raises(IndexError, match="out of bounds for axis"):
            layout.slice(base, shape)
    for base, shape in [((0,), (1,)), ((0, 0), (1, -2))]:
        with pytest.raises(ValueError):
            layout.slice(base, shape)


@pytest.mark.parametrize("key", [[0, 1], np.array([0]), True, np.True_, (0, [1]), ((0, 1), 0), 1.0, "a"])
def test_only_basic_indices_make_a_layout(key):
    with pytest.raises(IndexError, match="Only integers, slices"):
        Layout((2, 3))[key]


def test_bad_constructions():
    for arguments in [((2, -1),), ((2, 3), (1,))]:
        with pytest.raises(ValueError):
            Layout(*arguments)
    for arguments in [((2.0, 3),), ((2,), (1.5,)), ((2,), None, 0.5)]:
        with pytest.raises(TypeError):
            Layout(*arguments)


def test_numpy_integers_do_not_overflow():
    layout = Layout(np.array([1 << 20] * 2, np.int32))[np.int32(-1), np.int32(5) :: np.int32(1 << 18)]
    assert (layout.offset, layout.shape) == ((1 << 40) - (1 << 20) + 5, (4,))


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-2, 2:6], np.s_[1, None], np.s_[:0]])
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_bitcast_covers_the_bytes_that_numpy_does(key, width):
    layout, a = numbered((4, 8))
    a = a.astype(np.uint32)
    cast = bitcast_layout(layout[key], 32, 8 * width)
    assert np.array_equal(a.ravel().view(f"u{width}")[offsets(cast)], a[key].view(f"u{width}"))


@pytest.mark.parametrize("key", [np.s_[0, 0], np.s_[:, ::2], np.s_[:, :3], np.s_[:, 1:3]])
def test_bad_bitcasts(key):
    with pytest.raises(ValueError, match="Cannot bitcast"):
        bitcast_layout(Layout((4, 8))[key], 32, 64)


def test_splits_byte_against_counting_nibbles():
    rng = random.Random(0)
    for _ in range(2000):
        parent, a = numbered([rng.randint(1, 6) for _ in range(rng.randint(1, 3))])
        key = random_key(rng, a.ndim)
        try:
            held = set(np.ravel(a[key]).tolist())
        except IndexError:
            continue
        splits = any(n ^ 1 not in held and n ^ 1 < a.size for n in held)
        assert splits_byte(parent[key], parent) == splits, (parent, key)
