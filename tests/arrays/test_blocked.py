"""pack and unpack, against BlockedLayout's offsets and against NumPy's pad, reshape and transpose."""

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("shape", "tag"),
    [
        ((2, 3, 4, 5), "nchw"),
        ((2, 3, 4, 5), "axb"),
        ((2, 16, 3, 2), "nChw8c"),
        ((1, 19, 3, 3), "aBcd16b"),
        ((17, 5, 1, 2), "OIhw16i16o"),
        ((19, 21, 2), "ABx8b16a2b"),
        ((5, 7), "BA2a3b1a"),
        ((3,), "A4a"),
        ((0, 5), "aB4b"),
        ((), "x"),
    ],
)
def test_each_element_lands_on_its_offset_and_the_rest_is_zero(device, shape, tag, dtype):
    host = np.random.default_rng(0).integers(1, 8, shape).astype(dtype)
    layout = srt.BlockedLayout(shape, tag)
    expected = np.zeros(layout.physical_shape, dtype)
    expected.reshape(-1)[[layout.offset(coord) for coord in np.ndindex(shape)]] = host.reshape(-1)
    srt.full(layout.physical_shape, 7, dtype, device=device).wait()  # so that the next allocation is not zero by luck
    packed = srt.pack(srt.asarray(host, device=device), tag)
    assert packed.is_contiguous and packed.device is device
    np.testing.assert_array_equal(packed.numpy(), expected, strict=True)
    np.testing.assert_array_equal(srt.unpack(packed, tag, shape).numpy(), host, strict=True)


def test_a_large_strided_input(device):
    host = np.random.default_rng(0).random((3, 60, 56, 40), np.float32)
    padded = np.pad(host[:, ::-1].transpose(0, 3, 1, 2), ((0, 0), (0, 8), (0, 0), (0, 0)))
    packed = srt.pack(srt.asarray(host, device=device)[:, ::-1].transpose(0, 3, 1, 2), "nChw16c")
    np.testing.assert_array_equal(packed.numpy(), padded.reshape(3, 3, 16, 60, 56).transpose(0, 1, 3, 4, 2))
    np.testing.assert_array_equal(srt.unpack(packed[::-1], "nChw16c", (3, 40, 60, 56)).numpy(), padded[::-1, :40])


def test_the_result_is_a_copy_even_for_a_plain_tag(device):
    x = srt.zeros((2, 3), np.int32, device=device)
    srt.pack(x, "ab").fill(1)
    srt.unpack(x, "ab", (2, 3)).fill(1)
    assert not x.numpy().any()


def test_errors():
    x = srt.zeros((2, 3), np.float32)
    with pytest.raises(ValueError, match="at character 2"):
        srt.pack(x, "abc")
    with pytest.raises(srt.ArgumentError, match=r"stored as \(2, 1, 4\), but got \(2, 3\)"):
        srt.unpack(x, "aB4b", (2, 3))
    with pytest.raises(srt.ArgumentError, match="asarray"):
        srt.pack(np.zeros((2, 3)), "ab")


def test_a_command_replays_packing_and_tiles(device):
    def last_tile(x):
        return srt.tiles(srt.pack(x, "aB4b"), (2, 2), fill=-1)[-1].array

    host = np.arange(18, dtype=np.int32).reshape(3, 6)
    command = srt.record(last_tile, srt.zeros(host.shape, np.int32, device=device))
    expected = [[[12, 13, 14, 15], [16, 17, 0, 0]], [[-1] * 4] * 2]
    assert command(srt.asarray(host, device=device)).numpy().tolist() == expected
