"""Continue a prompt with a Llama-family model, taking the likeliest token at each step."""

import argparse
import json
import sys
import time

import numpy as np

import shortrt as srt
from shortrt.llm.checkpoint import Checkpoint
from shortrt.llm.generation import generate
from shortrt.llm.text import Tokenizer


def run(options: argparse.Namespace) -> None:
    model = Checkpoint(options.model)
    tokenizer = Tokenizer(model)
    prompt = tokenizer.encode(options.prompt, chat=options.chat)

    device = srt.device(options.device)
    program = srt.loads(model.source(device), device, parameters=model.parameters)
    positions = min(len(prompt) + options.tokens - 1, model.config.context)
    cache = srt.empty(model.config.cache_shape(positions), np.float32, device=device)

    text_of = tokenizer.stream(prompt)
    tokens, times = [], [time.perf_counter()]
    for token in generate(program, prompt, cache):
        tokens.append(token)
        times.append(time.perf_counter())
        if not options.json:
            print(text_of(token), end="", flush=True)
        if token in tokenizer.stops:
            break

    report = {
        "token_ids": tokens,
        "text": tokenizer.decode(tokens),
        "prefill_tokens_per_second": len(prompt) / (times[1] - times[0]),
        "decode_tokens_per_second": (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None,
    }
    print(json.dumps(report) if options.json else "")
    if len(tokens) < options.tokens and tokens[-1] not in tokenizer.stops:
        print(f"Stopped at the end of the model's context of {positions} tokens.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or a folder"
    )
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="the most tokens to add (default: 64)")
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat format")
    parser.add_argument("--device", default="local-task", metavar="URI")
    parser.add_argument("--json", action="store_true", help="print the new ids, their text and the rates at the end")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        run(options)
    except srt.Error as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
