"""Print the likeliest ImageNet classes of an image, by ResNet-18."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from export_resnet import exported
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps

import shortrt as srt

# As the weights were trained and validated.
RESIZED, CROPPED = 235, 224
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def open_image(path: Path) -> Image.Image:
    """Upright, and in RGB."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip instead of scaling
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def normalised(image: Image.Image) -> NDArray[Any]:
    pixels: NDArray[Any] = (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def read_image(path: Path) -> NDArray[Any]:
    """The middle of an image, as float32[1, 3, 224, 224]."""
    image = open_image(path)
    width, height = (RESIZED * side // min(image.size) for side in image.size)
    left, top = round((width - CROPPED) / 2), round((height - CROPPED) / 2)
    return normalised(
        image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + CROPPED, top + CROPPED))
    )


def class_names() -> dict[str, str]:
    """timm's repository does not name the 1,000 classes, but this one does."""
    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
    return dict(config["id2label"])


def classify(image: NDArray[Any], device: str) -> NDArray[Any]:
    """The probability of each class."""
    model = srt.load(exported(), device, shapes={"image": image.shape})
    logits = model(image).numpy()[0]
    if not np.isfinite(logits).all():
        raise srt.Error(f"The model's results on {model.device} are not finite.\nTry --device local-task.")
    odds: NDArray[Any] = np.exp(logits - logits.max())
    return np.asarray(odds / odds.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, metavar="IMAGE")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="how many classes to print (default: 5)")
    parser.add_argument("--device", default="local-task", metavar="URI")
    options = parser.parse_args()
    if options.top < 1:
        parser.error("--top must be at least 1")
    try:
        probabilities, names = classify(read_image(options.image), options.device), class_names()
    except (srt.Error, OSError, Image.DecompressionBombError) as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")
    for index in np.argsort(-probabilities)[: options.top]:
        print(f"{probabilities[index]:7.2%}  {index:3}  {names[str(index)]}")


if __name__ == "__main__":
    main()
