import io
import pickle
import random
import tracemalloc

import gguf
import iree.runtime as rt
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import shortrt as srt
from shortrt.arrays.summary import summarize_chunks
from shortrt.formats.arrays import read_entries, write_npy, write_npz, write_safetensors
from shortrt.layout.chunks import CHUNK

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {"x": X, "ünï/cödé": np.array([3, -4], np.int64), "half": np.ones((2, 2), np.float16)}


def save_gguf(path, arrays, **options):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "b"])
    for name, array in arrays.items():
        writer.add_tensor(name, array, **options)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_irpa(path, arrays):
    index = rt.ParameterIndex()
    for name, array in arrays.items():
        rt.parameter_index_add_numpy_ndarray(index, name, array)
    index.create_archive_file(str(path))


SAVERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "compressed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path, {"by": "test"}),
    "a.gguf": save_gguf,
    "a.irpa": save_irpa,
}


def check(entry, expected):
    assert entry.shape == expected.shape
    np.testing.assert_array_equal(entry.array(), expected, strict=True)
    assert b"".join(chunk.tobytes() for chunk in entry.row_major_chunks()) == expected.tobytes()


@pytest.mark.parametrize("name", SAVERS)
def test_archives_as_their_own_libraries_write_them(name, tmp_path):
    SAVERS[name](tmp_path / name, ARRAYS)
    entries = read_entries((tmp_path / name).rename(tmp_path / "no extension"))
    assert {entry.name for entry in entries} == set(ARRAYS)
    for entry in entries:
        check(entry, ARRAYS[entry.name])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "array",
    [
        X,
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(ml_dtypes.bfloat16),
        X.astype(ml_dtypes.float8_e5m2),
        X > 3,
        X * 1j,
        np.array(5),
        np.zeros((0, 3)),
    ],
    ids=lambda array: f"{array.dtype}{array.strides}",
)
def test_npy_as_numpy_writes_it(array, version, tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    [entry] = read_entries(tmp_path / "x.npy")
    check(entry, array)


def test_several_arrays_in_one_npy(tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        for array in ARRAYS.values():
            np.save(file, array)
    for entry, array in zip(read_entries(tmp_path / "x.npy"), ARRAYS.values(), strict=True):
        check(entry, array)


def test_untyped_entries_and_splats(tmp_path):
    rt.save_archive_file({"raw": X, "ones": rt.SplatValue(np.float32(1), CHUNK + 3)}, tmp_path / "a.irpa")
    entries = {entry.name: entry for entry in read_entries(tmp_path / "a.irpa")}
    assert all(entry.untyped for entry in entries.values())
    check(entries["raw"].typed(X.dtype), X.reshape(-1))
    check(entries["ones"].typed(X.dtype), np.ones(CHUNK + 3, np.float32))


def test_quantised_gguf(tmp_path):
    values = np.random.default_rng(0).standard_normal((CHUNK // 64 + 1, 64), np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    save_gguf(tmp_path / "q.gguf", {"w": gguf.quantize(values, kind)}, raw_dtype=kind)
    [entry] = read_entries(tmp_path / "q.gguf")
    assert (entry.quantization, entry.nbytes) == ("Q8_0", values.size // 32 * 34)
    np.testing.assert_allclose(entry.array(), values, atol=0.03)


def test_what_is_written_opens_in_the_formats_own_libraries(tmp_path):
    arrays = {**ARRAYS, "strided": X[:, ::2], "flags": X > 3, "scalar": np.array(1.5)}
    for write, load in ((write_npz, np.load), (write_safetensors, safetensors.numpy.load_file)):
        with open(tmp_path / "out", "wb") as file:
            write(file, arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(load(tmp_path / "out")[name], array, strict=True)
    write_npy(file := io.BytesIO(), X.astype(ml_dtypes.float8_e5m2))
    assert np.load(io.BytesIO(file.getvalue())).tobytes() == X.astype(ml_dtypes.float8_e5m2).tobytes()


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_never_loaded(tmp_path):
    objects = np.array([LeavesAMark(tmp_path / "mark")])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "b.npz", x=objects)
    (tmp_path / "c.npy").write_bytes(pickle.dumps(objects))
    for name in ("a.npy", "b.npz", "c.npy"):
        with pytest.raises(srt.ArgumentError, match=r"pickle.*never loaded"):
            read_entries(tmp_path / name)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(("array", "message"), [(np.array(["a"]), "holds <U1"), (np.zeros(1, "i4,f4"), "records")])
def test_types_that_no_device_holds(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(srt.ArgumentError, match=message):
        read_entries(tmp_path / "x.npy")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")  # from parsing damaged headers
@pytest.mark.parametrize("name", [*SAVERS, "a.npy"])
def test_truncated_and_damaged_files(name, tmp_path):
    path = tmp_path / name
    SAVERS.get(name, lambda path, _: np.save(path, X))(path, {"x": X})
    data = path.read_bytes()
    end = data.index(X.tobytes()) + X.nbytes if X.tobytes() in data else len(data)
    for length in range(0, end, 7):
        path.write_bytes(data[:length])
        with pytest.raises(srt.ArgumentError, match=r"truncated|empty|is not a"):
            read_entries(path)
    generator = random.Random(0)
    for _ in range(300):
        damaged = bytearray(data)
        damaged[generator.randrange(min(len(data), 400))] = generator.randrange(256)
        path.write_bytes(damaged)
        try:
            assert all(entry.array().shape == entry.shape for entry in read_entries(path))
        except srt.ArgumentError as error:
            assert name in str(error)


@pytest.mark.parametrize("name", ["compressed.npz", "a.safetensors"])
def test_streaming_keeps_memory_flat(name, tmp_path):
    SAVERS[name](tmp_path / name, {"x": np.ones(32 * CHUNK, np.float32)})
    tracemalloc.start()
    summary = summarize_chunks(read_entries(tmp_path / name)[0].chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary.size, summary.mean) == (32 * CHUNK, 1)
    assert peak < 40 * CHUNK  # the array itself is 128 * CHUNK bytes
