"""Print the cosine similarity of each pair of sentences, by all-MiniLM-L6-v2."""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import shortrt as srt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENS = 32  # sentences are padded to a multiple of this, so that one program of fixed shapes serves many
MOST_TOKENS = 512  # the model has no more positions


def tokenize(sentences: Sequence[str]) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoded = [tokenizer.encode(sentence).ids for sentence in sentences]
    for number, ids in enumerate(encoded, 1):
        if len(ids) > MOST_TOKENS:
            raise srt.ArgumentError(f"Sentence {number} has {len(ids)} tokens, but the model takes {MOST_TOKENS}.")
    return encoded


def embed(sentences: Sequence[str], device: str, quantized: bool) -> NDArray[Any]:
    """One vector of length 1 for each sentence: the mean of its tokens' hidden states."""
    encoded = tokenize(sentences)
    length = -(-max(map(len, encoded)) // TOKENS) * TOKENS
    path = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx" if quantized else "onnx/model.onnx")
    model = srt.load(path, device, shapes={"input_ids": (1, length)})

    queued = []
    for ids in encoded:
        padded, mask = np.zeros((2, 1, length), np.int64)
        padded[0, : len(ids)], mask[0, : len(ids)] = ids, 1
        hidden = model(input_ids=padded, attention_mask=mask, token_type_ids=np.zeros_like(mask))
        queued.append(hidden[0, : len(ids)])  # a view; nothing has waited yet
    vectors = np.stack([states.numpy().mean(axis=0) for states in queued])
    if not np.isfinite(vectors).all():
        raise srt.Error(f"The model's results on {model.device} are not finite.\nTry --device local-task.")
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+", metavar="SENTENCE")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--quantized", action="store_true", help="use the model's 8-bit file")
    options = parser.parse_args()
    if len(options.sentences) < 2:
        parser.error("give at least two sentences")
    try:
        vectors = embed(options.sentences, options.device, options.quantized)
    except (srt.Error, OSError) as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")
    for (a, first), (b, second) in itertools.combinations(zip(options.sentences, vectors, strict=True), 2):
        print(f"{first @ second:7.4f}  {a!r}  {b!r}")


if __name__ == "__main__":
    main()
