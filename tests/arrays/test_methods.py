"""ndarray's methods and attributes, and those of Storage, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt

HOST = np.random.default_rng(0).standard_normal((3, 4, 4)).astype(np.float32)
READING = """all() any(0) argmax(-1) argmin() argpartition(1) argsort(axis=1) byteswap() clip(0,1) compress([0,1],0)
    conj() conjugate() cumprod(1) cumsum() dot(HOST[0]) flatten() flatten('F') getfield(np.int16)
    item(5) item(1,2,0) itemsize
    max(axis=(0,2),keepdims=True) mean() min(0) nonzero() prod(2) repeat(2,1) round(1) std(ddof=1) sum(dtype=float)
    take([1,0],2) tobytes() tolist() trace() var(0) flat[3] ravel() ravel('F') ravel('K') imag copy('F')
    reshape(-1,copy=True) reshape(6,-1,order='F',copy=True) dumps().__class__ to_device('cpu')""".split()  # noqa: SIM905
VIEWS = ["mT", "swapaxes(0,-1)", "diagonal()", "diagonal(1,2,0)", "diagonal(-1,1,2)", "real"]


def same(ours, theirs, name):
    assert type(ours) in (type(theirs), srt.DeviceArray), name
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), name, strict=True)


@pytest.mark.parametrize("view", ["", "[:, ::-1, 1:]"])
def test_what_only_reads_gives_what_numpy_gives(device, view):
    x = srt.asarray(HOST, device=device)
    for use in READING + VIEWS:
        if not (view and use.startswith("dot")):
            ours, theirs = (eval(f"x{view}.{use}", globals() | {"x": each}) for each in (x, HOST))
            if np.asarray(theirs).dtype.kind == "f" and use != "byteswap()":
                np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, err_msg=use, strict=True)
            else:
                same(ours, theirs, use)
            assert (
                np.shares_memory(ours, x) if use in VIEWS else not isinstance(ours, np.ndarray) or ours.flags.writeable
            )
    assert eval(f"x{view}.strides") == eval(f"HOST{view}.strides")


def test_every_other_name_of_ndarray_says_what_to_write():
    x, z = srt.asarray(HOST), srt.asarray(np.complex64([[1 + 2j, 3 + 4j]]))
    for name in (name for name in dir(HOST) if name[0] != "_" and not hasattr(x, name) and hasattr(HOST, name)):
        with pytest.raises(AttributeError, match=f"A DeviceArray has no '{name}'.\n."):
            getattr(x, name)
    with pytest.raises(ValueError, match="read-only"):
        x.flat[0] = 1
    x.sum(0, out=(total := srt.empty((4, 4), np.float32)))
    same(total, HOST.sum(0), "out")
    z.T.imag.fill(9)
    assert (z.tolist(), z.real.tolist(), "abc"[srt.asarray(2)]) == ([[1 + 9j, 3 + 9j]], [[1, 3]], "c")


def values(dtype):
    """Every kind of bit pattern: the smallest floats, ties, infinities and NaN among them."""
    random, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    drawn = random.integers(0, 2 if dtype is bool else 256, 70001 * size, np.uint8).view(dtype)
    ordinary = np.concatenate(
        [random.normal(0, 50, 999), 2.0 ** np.arange(-152, 0), 1 + np.arange(99) * 2.0**-11, [0, -0.0]]
    )
    return np.concatenate([drawn, ordinary.astype(dtype)]) if np.dtype(dtype).kind in "fV" else drawn


def check_casts(device, pairs, monkeypatch):
    for given, wanted in pairs:
        with np.errstate(all="ignore"):
            host = values(given)
            if np.dtype(given).kind in "fV" and np.dtype(wanted).kind in "iu":  # outside its range, NumPy defines none
                wide = host.astype(np.float64)
                host = host[(wide > np.iinfo(wanted).min - 1.0) & (wide < np.iinfo(wanted).max)]
            expected = host[1:].astype(wanted)
        with monkeypatch.context() as patch:
            patch.setattr(srt.DeviceArray, "numpy", lambda _: pytest.fail("it went through the host"))
            result = srt.asarray(host, device=device)[1:].astype(wanted)
        assert (result.dtype, result.device) == (expected.dtype, device)
        wide = np.float32 if wanted is ml_dtypes.bfloat16 else wanted
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result.numpy().astype(wide), expected.astype(wide), f"{given} to {wanted}")


def test_astype_runs_on_the_device(device, monkeypatch):
    check_casts(device, [(np.float32, np.float16), (np.uint8, np.float32)], monkeypatch)
    x = srt.asarray(HOST, device=device)
    same(x.T.astype(np.float16), HOST.T.astype(np.float16), "strided")
    same(x[0, 0, 0].astype(np.complex64), HOST[0, 0, 0].astype(np.complex64), "by the host")
    assert x.astype("f4", copy=False) is x and x[:0].astype(int).shape == (0, 4, 4)
    with pytest.raises(TypeError, match="according to the rule 'safe'"):
        x.astype(np.int8, casting="safe")


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_astype_for_each_way_to_convert(device, monkeypatch):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    pairs = [*itertools.permutations((np.float32, np.float64, ml_dtypes.bfloat16), 2), (np.float16, np.float64)]
    pairs += [(np.float64, np.float16), (np.float32, np.uint32)]
    pairs += [(np.float32, bool), (np.int64, bool), (bool, np.float16), (np.int8, np.uint64), (np.uint32, np.int16)]
    pairs += [(np.float64, np.uint64), (np.float32, np.int8), (np.float16, np.int64), (np.int64, np.float32)]
    check_casts(device, pairs, monkeypatch)


def test_storage(device):
    storage = srt.Storage.allocate(24, device=device)
    storage.fill(b"abc")
    storage.subspan(1, 10).fill(b"01")
    with storage.subspan(20, 4).map("rw") as data:
        data[:2] = data[:2].tobytes().upper()
        with pytest.raises(srt.ArgumentError, match="is mapped"):
            storage.fill(b"x")
    storage.subspan(3, 12).copy_from(storage.subspan(0, 12))
    (other := srt.Storage.allocate(24, device="local-sync")).copy_from(storage)
    with other.map() as data:
        assert (bytes(data), data.readonly) == (b"a01a0101010101cabcabCAbc", True)
    for wrong in (
        lambda: storage.fill(b"12345"),
        lambda: storage.fill(0),
        lambda: storage.copy_from(other.subspan(0, 3)),
    ):
        with pytest.raises(srt.ArgumentError, match="24"):
            wrong()
    with pytest.raises(srt.ArgumentError, match="not to a Storage"):
        srt.record(lambda: storage.fill(b"x"))
