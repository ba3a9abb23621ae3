"""Write down what is said in a sound file, by Whisper. The keys and values of the text so far stay on the device."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from exporting import whisper
from exporting.network import cached, settings
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shortrt as srt
from shortrt.dtypes import Array


def read_sound(path: Path) -> Array:
    """As one channel at Whisper's rate."""
    with path.open("rb") as file:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    sound, length = channels.mean(1), round(len(channels) * whisper.RATE / rate)
    if length and rate != whisper.RATE:
        sound = np.fft.irfft(np.fft.rfft(sound), length) * (length / len(sound))
    return np.asarray(sound, np.float32)


def models() -> tuple[Path, Path]:
    return cached("whisper-tiny-encoder", whisper.encoder), cached("whisper-tiny-decoder", whisper.decoder)


def write_down(
    hear: Callable[..., Any], step: Callable[..., Any], sound: Array, rules: dict[str, Any], language: int | None
) -> Iterator[int]:
    """The likeliest tokens for up to 30 seconds. Without a `language`, the likeliest one is taken."""
    heard = hear(np.pad(sound, (0, whisper.WINDOW - len(sound))))
    cache = [np.zeros((each.shape[0], 0, each.shape[2]), np.float32) for each in heard]
    token, languages = rules["decoder_start_token_id"], np.array(list(rules["lang_to_id"].values()))
    prompt = [language, rules["task_to_id"]["transcribe"], rules["no_timestamps_token_id"]]
    for position in range(rules["max_length"] - 1):
        result, *cache = step(np.array([token]), *heard, *cache)
        scores = np.array(result)[0]
        if not np.isfinite(scores).all():
            raise srt.Error("The model's scores are not finite.\nCheck the sound for NaN and infinity.")
        if position < len(prompt):
            token = prompt[position] or int(languages[scores[languages].argmax()])
            continue
        scores[rules["suppress_tokens"] + rules["begin_suppress_tokens"] * (position == len(prompt))] = -np.inf
        if (token := int(scores.argmax())) == rules["eos_token_id"]:
            return
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE.wav")
    parser.add_argument("--language", metavar="CODE", help="such as en or de; by default it is detected")
    parser.add_argument("--device", default="local-task", metavar="URI")
    options = parser.parse_args()
    try:
        sound, rules = read_sound(options.file), settings(whisper.REPOSITORY, "generation_config.json")
        language = rules["lang_to_id"].get(f"<|{(options.language or '').lower()}|>")
        if options.language and not language:
            parser.error(f"Whisper has no language {options.language!r}")
        tokenizer = Tokenizer.from_file(hf_hub_download(whisper.REPOSITORY, "tokenizer.json"))
        hear, step = (srt.load(path, options.device) for path in models())
        for start in range(0, len(sound), whisper.WINDOW):
            tokens = write_down(hear, step, sound[start : start + whisper.WINDOW], rules, language)
            print(tokenizer.decode(list(tokens)).strip(), flush=True)
    except (srt.Error, OSError) as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")
    except soundfile.LibsndfileError as error:
        parser.exit(2, f"Cannot read {options.file} as sound: {error.error_string}\n")


if __name__ == "__main__":
    main()
