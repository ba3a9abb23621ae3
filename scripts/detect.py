"""Find the objects in an image by DETR, print them, and save a copy of the image with their boxes."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from classify import normalised, open_image
from exporting import detr
from exporting.network import cached, settings
from PIL import Image, ImageDraw, ImageFont

import shortrt as srt
from shortrt.dtypes import Array

SHORTER, LONGEST = 800, 1333  # sides, as the weights were validated


class Found(NamedTuple):
    score: float
    name: str
    box: tuple[float, ...]  # left, top, right and bottom, in pixels


def prepared(image: Image.Image) -> Array:
    scale = min(SHORTER / min(image.size), LONGEST / max(image.size))
    width, height = (
        max(1, round(side * scale) if side == min(image.size) else int(side * scale + 1e-6)) for side in image.size
    )
    return normalised(image.resize((width, height), Image.Resampling.BILINEAR))


def model() -> Path:
    return cached("detr-resnet-50", detr.detector)


def detect(image: Image.Image, threshold: float, device: str) -> list[Found]:
    logits, boxes = (each.numpy() for each in srt.load(model(), device)(prepared(image)))
    if not np.isfinite(logits).all():
        raise srt.Error(f"The model's results on {device} are not finite.\nTry --device local-task.")
    odds, names = np.exp(logits - logits.max(1, keepdims=True)), settings(detr.REPOSITORY)["id2label"]
    shares = (odds / odds.sum(1, keepdims=True))[:, :-1]  # the last class is that of no object
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]) * (image.size * 2)
    found = [
        Found(float(each.max()), names[str(each.argmax())], tuple(box))
        for each, box in zip(shares, corners, strict=True)
    ]
    return sorted((each for each in found if each.score > threshold), reverse=True)


def draw(image: Image.Image, objects: list[Found]) -> None:
    pen, line = ImageDraw.Draw(image), max(2, max(image.size) // 300)
    font, colours = ImageFont.load_default(7 * line), dict[str, str]()
    for score, name, box in reversed(objects):
        colour = colours.setdefault(name, f"hsl({len(colours) * 137 % 360}, 90%, 35%)")
        text, corner = f"{name} {score:.0%}", (max(box[0], 0) + line, max(box[1], 0) + line)
        pen.rectangle(box, outline=colour, width=line)
        pen.rectangle(
            (corner[0] - line, corner[1] - line, *(at + line for at in pen.textbbox(corner, text, font)[2:])), colour
        )
        pen.text(corner, text, "white", font)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="by default NAME-detected.png, in this folder"
    )
    parser.add_argument("--threshold", type=float, default=0.9, metavar="SCORE", help="from 0 to 1 (default: 0.9)")
    parser.add_argument("--device", default="local-task", metavar="URI")
    options = parser.parse_args()
    output = options.output or Path(f"{options.image.stem}-detected.png")
    if not 0 <= options.threshold <= 1:
        parser.error("--threshold must be from 0 to 1")
    if output.suffix.lower() not in Image.registered_extensions() or output.resolve() == options.image.resolve():
        parser.error("--output must be another file than the image, with a suffix such as .png")
    try:
        objects = detect(image := open_image(options.image), options.threshold, options.device)
        for score, name, box in objects:
            print(f"{score:7.2%}  {name:<16}", *(f"{at:7.1f}" for at in box))
        draw(image, objects)
        image.save(output)
    except (srt.Error, OSError, Image.DecompressionBombError) as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")
    print(f"{len(objects)} found, and drawn in {output}")


if __name__ == "__main__":
    main()
