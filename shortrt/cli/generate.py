"""Continue a prompt with a language model. With --chat and no prompt, hold a conversation."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from shortrt.cli import flags
from shortrt.cli.report import print_json
from shortrt.errors import ArgumentError

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop", "schema")


def _schema(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, model = parser.add_argument, "HuggingFaceTB/SmolLM2-135M-Instruct"
    add("--model", default=model, help=f"a Hugging Face name, a folder or a .gguf file (default: {model})")
    add("--prompt", metavar="TEXT")
    add("--tokens", type=int, metavar="N", help="the most tokens to add (default: 64, or 1024 in a conversation)")
    add("--chat", action="store_true", help="put the prompt in the model's chat format")
    add("--system", metavar="TEXT", help="a chat's first message")
    add("--device", default="local-task", metavar="URI")
    add("--quantize", type=str.lower, choices=["q8_0", "q4_0"], help="round float weights to this type")
    add("--precision", type=str.lower, choices=["bf16"], help="let products with float weights round both factors")
    add("--revision", metavar="NAME", help="a commit, a tag or a branch on the Hub")
    add("--context", type=flags.count, metavar="N", help="the most tokens in a sequence (default: the model's limit)")
    add("--temperature", type=flags.amount, default=0, metavar="T", help="0, the default, takes the likeliest token")
    add("--top-k", type=flags.count, metavar="K", help="draw from this many of the likeliest tokens")
    add("--top-p", type=flags.amount, metavar="P", help="draw from the likeliest tokens that make up this share")
    add("--min-p", type=flags.amount, metavar="P", help="draw from tokens at least this share as likely as the best")
    add("--repetition-penalty", type=flags.amount, metavar="X", help="above 1, it discourages earlier tokens")
    add("--seed", type=flags.count, metavar="N")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; repeat it for several")
    add("--schema", type=_schema, metavar="FILE", help="write only JSON that fits the JSON Schema in this file")
    add("--json", action="store_true", help="print the new ids, their text and the rates at the end")


def main(args: argparse.Namespace) -> int:
    if args.tokens is not None and args.tokens < 1:
        raise ArgumentError("--tokens must be at least 1.")
    if not args.chat and (args.prompt is None or args.system):
        raise ArgumentError("Give --prompt TEXT, or --chat for a conversation. --system needs --chat.")
    from shortrt.llm.model import LanguageModel

    model = LanguageModel(
        args.model,
        args.device,
        quantize=args.quantize,
        context=args.context,
        precision=args.precision,
        revision=args.revision,
    )
    history = [{"role": "system", "content": args.system}] * bool(args.system)
    if args.prompt is not None:
        _answer(model, [*history, {"role": "user", "content": args.prompt}] if args.chat else args.prompt, args, 64)
        return 0
    while True:
        try:
            # Lines may come from a file that was saved on Windows.
            line = input("> " * sys.stdin.isatty()).removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            return 0
        if line.strip():
            history.append({"role": "user", "content": line})
            history.append({"role": "assistant", "content": _answer(model, history, args, 1024)})


def _answer(model: Any, prompt: Any, args: argparse.Namespace, usual: int) -> str:
    from shortrt.llm.model import request_for, stream_of

    limit = args.tokens or usual
    request = request_for(model, prompt, max_tokens=limit, **{name: getattr(args, name) for name in _SAMPLING})
    given, result, times = len(request.ids), request.result, request.times
    for piece in stream_of(model, request):
        print("" if args.json else piece, end="", flush=True)
    count = len(result.token_ids)
    report = {
        "token_ids": result.token_ids,
        "text": result.text if args.stop else model.detokenize(result.token_ids),
        "prefill_tokens_per_second": given / (times[1] - times[0]),
        "decode_tokens_per_second": (count - 1) / (times[-1] - times[1]) if count > 1 else None,
        "finish_reason": result.finish_reason,
    }
    print_json(report) if args.json else print(flush=True)
    if count < limit and result.finish_reason == "length":
        print(f"Stopped at the end of the model's context of {given + count - 1} tokens.", file=sys.stderr)
    return result.text
