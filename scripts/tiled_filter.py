"""Filter an image of any size with the fixed-shape convolution in programs/conv.mlir, one tile at a time.

python scripts/tiled_filter.py photo.jpg --filter edges --output edges.png --device vulkan

The result is checked against the same filter over the whole image in NumPy. Exit 1 means that they differ.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import shortrt as srt
from shortrt.dtypes import Array
from shortrt.errors import require

PROGRAM = Path(__file__).resolve().parent.parent / "programs" / "conv.mlir"
TILE, HALO = 128, 2

_BLUR = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
_IDENTITY = np.outer([0, 0, 1, 0, 0], [0, 0, 1, 0, 0])
FILTERS = {"blur": _BLUR, "sharpen": 2 * _IDENTITY - _BLUR, "edges": 8 * (_IDENTITY - _BLUR)}


def filter_tiles(program: srt.Program, image: Array, weights: Array) -> Array:
    """Filter on the device. The image is uploaded once, and the result is read once."""
    pixels = srt.asarray(image, device=program.device)
    taps = srt.asarray(weights, device=program.device)
    result = srt.empty(image.shape, np.float32, device=program.device)
    for tile in srt.tiles(pixels, (TILE, TILE), halo=HALO):
        (top, left), (height, width) = tile.coord, tile.valid
        result[top : top + height, left : left + width] = program(tile.array, taps)[:height, :width]
    return result.numpy()


def filter_whole(image: Array, weights: Array) -> Array:
    """The same filter in NumPy, with zeros outside the image."""
    height, width, _ = image.shape
    padded = np.pad(image, ((HALO, HALO), (HALO, HALO), (0, 0)))
    result = np.zeros_like(image)
    for (i, j), weight in np.ndenumerate(weights):
        result += weight * padded[i : i + height, j : j + width]
    return result


def rings(height: int, width: int) -> Array:
    """Coloured rings that get finer outwards, on which a seam between tiles would show."""
    y, x = np.ogrid[:height, :width]
    phase = ((y - height / 2) ** 2 + (x - width / 2) ** 2) / max(height, width)
    return np.asarray(127.5 + 127.5 * np.cos(phase[..., None] + np.arange(3)), np.float32)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="?", type=Path, help="any image that Pillow reads; without one, a test pattern")
    parser.add_argument("--filter", choices=FILTERS, default="blur")
    parser.add_argument("-o", "--output", type=Path, default=Path("filtered.png"))
    parser.add_argument("--device", default="local-task")
    options = parser.parse_args(arguments)

    weights = FILTERS[options.filter].astype(np.float32)
    try:
        pillow = require("PIL.Image", "examples")
        image = np.asarray(pillow.open(options.image).convert("RGB"), np.float32) if options.image else rings(601, 803)
        program = srt.load(PROGRAM, options.device)
        start = time.perf_counter()
        result = filter_tiles(program, image, weights)
        seconds = time.perf_counter() - start
        pillow.fromarray(result.round().clip(0, 255).astype(np.uint8)).save(options.output, "PNG")
    except (OSError, srt.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    difference = float(np.abs(result - filter_whole(image, weights)).max())
    print(f"Filtered {image.shape[1]}x{image.shape[0]} pixels on {program.device} in {seconds * 1e3:.1f} ms.")
    print(f"Wrote {options.output}. Largest difference from the whole-image result: {difference:.2g} of 255.")
    return 0 if difference < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
