"""tiles() against windows of a padded ndarray, and the script that filters an image with them."""

import numpy as np
import pytest

import shortrt as srt


@pytest.mark.parametrize(
    ("shape", "tile", "halo"),
    [
        ((10, 13), (4, 5), 0),
        ((10, 13), (4, 5), 1),
        ((8, 12, 3), (4, 4), (0, 2)),
        ((3, 2), (5, 5), 4),
        ((7, 2), (1,), 3),
        ((0, 4), (2, 2), 1),
    ],
)
def test_windows_match_a_padded_array_and_cover_it_once(device, shape, tile, halo):
    host = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    halos = np.broadcast_to(halo, len(tile))
    padding = [(h, h + size) for h, size in zip(halos, tile, strict=True)] + [(0, 0)] * (len(shape) - len(tile))
    padded, covered = np.pad(host, padding, constant_values=-9), np.zeros(shape, int)
    for t in srt.tiles(srt.asarray(host.T, device=device).T, tile, halo=halo, fill=-9):
        window = tuple(map(slice, t.coord, t.coord + np.array(tile) + 2 * halos))
        np.testing.assert_array_equal(t.array.numpy(), padded[window], strict=True)
        inside = covered[tuple(map(slice, t.coord, np.add(t.coord, tile)))]
        assert inside.shape[: len(tile)] == t.valid
        inside += 1
    assert (covered == 1).all()


def test_interior_tiles_are_views_and_edge_tiles_are_copies(device):
    x = srt.zeros((12, 12), np.int32, device=device)
    for t in srt.tiles(x, (4, 4), halo=1):
        t.array.fill(1)
    np.testing.assert_array_equal(x.numpy(), np.pad(np.ones((6, 6)), 3))


def test_split_deals_every_tile_once():
    tiles = srt.tiles(srt.zeros((10, 13), np.uint8), (4, 5))
    coords = [t.coord for t in tiles]
    assert coords == [(y, x) for y in (0, 4, 8) for x in (0, 5, 10)] and tiles[-1].valid == (2, 3)
    assert [[t.coord for t in share] for share in tiles.split(2)] == [coords[::2], coords[1::2]]
    assert [len(share) for share in tiles.split(11)] == [1] * 9 + [0] * 2
    assert [t.coord for t in tiles.split(2)[1].split(3)[0]] == coords[1::6]
    with pytest.raises(IndexError, match="9 tiles"):
        tiles[9]
    with pytest.raises(ValueError, match="at least one"):
        tiles.split(0)


@pytest.mark.parametrize(
    "bad", [{"tile": (0, 2)}, {"tile": (2, 2, 2)}, {"halo": -1}, {"halo": (1,)}, {"fill": 300}, {"fill": [1, 2]}]
)
def test_bad_arguments_raise_before_any_tile_is_made(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        srt.tiles(srt.zeros((4, 4), np.uint8), **{"tile": (2, 2)} | bad)


@pytest.fixture
def script(programs, monkeypatch):
    monkeypatch.syspath_prepend(programs.parent / "scripts")
    return __import__("tiled_filter")


def test_tiled_convolution_equals_the_whole(device, programs, script):
    program, rng = srt.load(programs / "conv.mlir", device), np.random.default_rng(0)
    for size in (1, 1), (128, 128), (270, 300):
        # Small integers, so that the order of the sums cannot matter.
        image, weights = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((*size, 3), (5, 5)))
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, ((2, 2), (2, 2), (0, 0))), (5, 5), (0, 1))
        expected = np.einsum("yxcij,ij->yxc", windows, weights)
        np.testing.assert_array_equal(script.filter_tiles(program, image, weights), expected)


def test_the_script_writes_a_png(device, script, tmp_path, capsys):
    pillow = pytest.importorskip("PIL.Image")
    pillow.new("L", (150, 20), 200).save(tmp_path / "grey.bmp")
    assert script.main([str(tmp_path / "grey.bmp"), "--output", str(tmp_path / "out.png"), "--device", device.uri]) == 0
    with pillow.open(tmp_path / "out.png") as written:
        assert (written.format, written.size, written.getpixel((128, 10))) == ("PNG", (150, 20), (200, 200, 200))
    assert script.main([str(tmp_path / "missing.png")]) == 2
    assert "missing.png" in capsys.readouterr().err


def test_a_deep_queue_of_copies_and_calls(device, programs, run_python):
    """IREE's Vulkan driver loses the device if copies and calls that wait for each other sit on two of its queues."""
    done = run_python(f"""
        import numpy as np, shortrt as srt

        add = srt.load({str(programs / "add.mlir")!r}, {device.uri!r})
        host = np.arange(2399, dtype=np.float32)
        x, doubled = srt.asarray(host, device=add.device), srt.zeros(2399, np.float32, device=add.device)
        for t in srt.tiles(x, 8):
            doubled[t.coord[0] :][: t.valid[0]] = add(t.array, t.array)[: t.valid[0]]
        assert (doubled.numpy() == 2 * host).all()
    """)
    assert done.returncode == 0, done.stderr
