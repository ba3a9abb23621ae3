"""Generation from Python and from the command line, on a tiny model whose tokens are bytes."""

import json
import subprocess
import sys

import numpy as np
import pytest

import shortrt as srt
from programs.llama import Checkpoint, Tokenizer
from shortrt.llm.folder_tokenizer import folder_text
from shortrt.llm.requests import Request
from shortrt.llm.sampling import Sampling

START = 256


@pytest.fixture
def tiny(of_bytes):
    return of_bytes


def greedy(tiny, ids, count):
    for _ in range(count):
        ids = [*ids, int(tiny.logits(ids)[-1].argmax())]
    return ids[-count:]


def test_json_and_the_stop_token(tiny, generate):
    expected = greedy(tiny, [START, *b"Once upon a time"], 6)
    (tiny.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, expected[-1]]}))
    result = generate("--model", tiny.folder, "--prompt", "Once upon a time", "--tokens", 20, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert list(report) == [
        "token_ids",
        "text",
        "prefill_tokens_per_second",
        "decode_tokens_per_second",
        "finish_reason",
    ]
    assert report["token_ids"] == expected[: expected.index(expected[-1]) + 1]
    assert report["prefill_tokens_per_second"] > 0 and report["decode_tokens_per_second"] > 0


def test_a_long_prompt_stops_at_the_end_of_the_context(tiny, generate):
    prompt = ("the quick brown fox " * 32)[:638]
    result = generate("--model", tiny.folder, "--prompt", prompt, "--tokens", 10**12, "--json")
    assert json.loads(result.stdout)["token_ids"] == greedy(tiny, [START, *prompt.encode()], 2)
    assert "end of the model's context of 640 tokens" in result.stderr


def test_a_prompt_longer_than_the_context(tiny, generate):
    result = generate("--model", tiny.folder, "--prompt", "x" * 640)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("shortrt: error: The prompt has 641 tokens, but the model's context holds 640.")


@pytest.mark.slow
def test_damaged_weights_are_an_error_and_not_text(tiny, generate):
    path = tiny.folder / "model-0.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + b"\xff" * 64)
    result = generate("--model", tiny.folder, "--prompt", "x")
    assert (result.returncode, result.stdout) == (2, "")
    assert "not finite" in result.stderr


def test_streaming_keeps_characters_whole(tiny):
    text_of = Tokenizer(Checkpoint(tiny.folder)).stream([START, *b"caf"])
    assert [text_of(token) for token in [*"é!".encode(), 257]] == ["", "é", "!", ""]


@pytest.mark.parametrize("where", ["file", "string", "list"])
def test_chat_template(tiny, where):
    template = "{{ bos_token }}[{{ messages[0].content }}]{% if add_generation_prompt %}\n>{% endif %}"
    settings = {"bos_token": {"content": "<s>"}}
    if where == "file":
        (tiny.folder / "chat_template.jinja").write_text(template)
    else:
        settings["chat_template"] = template if where == "string" else [{"name": "default", "template": template}]
    (tiny.folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert Tokenizer(Checkpoint(tiny.folder)).encode("{{ 1 }}", chat=True) == [START, *b"[{{ 1 }}]>"]


def test_prompts_that_cannot_be_encoded(tiny):
    tokenizer = Tokenizer(Checkpoint(tiny.folder))
    with pytest.raises(srt.ArgumentError, match="no chat template"):
        tokenizer.encode("hi", chat=True)
    with pytest.raises(srt.ArgumentError, match="not valid Unicode at character 1"):
        tokenizer.encode("a\udcff")
    (tiny.folder / "chat_template.jinja").write_text("{{ raise_exception('needs a system turn') }}")
    with pytest.raises(srt.ArgumentError, match="refuses the prompt: needs a system turn"):
        Tokenizer(Checkpoint(tiny.folder)).encode("hi", chat=True)


TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def test_a_batch_gives_what_each_prompt_gives_alone(tiny, device):
    model, prompts = srt.LanguageModel(tiny.folder, device), [[START, *b"abcdefghijk"[:n]] for n in range(11)]
    expected = [greedy(tiny, ids, 5) for ids in prompts]
    assert [each.token_ids for each in model.generate_batch(prompts, max_tokens=5)] == expected
    (tiny.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": (end := expected[2][1])}))
    for result, wanted in zip(
        srt.LanguageModel(tiny.folder, device).generate_batch(prompts, max_tokens=5), expected, strict=True
    ):
        assert result.token_ids == wanted[: [*wanted, end].index(end) + 1]
        assert result.finish_reason == ("stop" if end in wanted else "length")
    assert model.generate_batch([]) == []


def test_the_cache_grows_and_a_later_turn_computes_only_what_is_new(tiny, computed):
    model, ids = srt.LanguageModel(tiny.folder), [START, *b"ab"]
    ids += model.generate(ids, max_tokens=300).token_ids
    counts = computed(model)
    assert ids[3:] == tiny.logits(ids)[2:-1].argmax(1).tolist()
    for prompt in ([*ids, 5, 6], [*ids[:100], 7, 8, 9, 10]):
        assert model.generate(prompt, max_tokens=3).token_ids == greedy(tiny, prompt, 3)
    assert counts == [3, 1, 1, 4, 1, 1]


def test_streams_may_be_interleaved_and_seeds_repeat(tiny):
    model, options = srt.LanguageModel(tiny.folder), {"temperature": 1.0, "seed": 3, "max_tokens": 40}
    streams, texts = [model.stream(prompt, **options) for prompt in "ab"], ["", ""]
    for _ in range(40):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == [each.text for each in model.generate_batch(["a", "b"], **options)]
    assert texts[0] == model.generate("a", **options).text != model.generate("a", **options | {"seed": 4}).text


@pytest.mark.parametrize(
    ("stops", "tokens", "expected"),
    [
        (["é!", "zz"], "aé.é!b".encode(), ["a", "", "", "é.", "", "", ""]),
        (["</s>"], [*b"a<", START, *b"b", 257, *b"c"], ["a", "", "<", "b", ""]),
        (["b</s>c"], [*b"b", 257, *b"b", 257, *b"cd"], ["", "", "b", "", ""]),
    ],
    ids=["text", "special token", "both"],
)
def test_a_stop_string_is_held_back_and_cut_off(tiny, stops, tokens, expected):
    request, pieces = Request([START], 99, Sampling(), stops, folder_text(tiny.folder)), []
    for token in (token for token in tokens if not request.done):
        request.take(np.eye(259, dtype=np.float32)[[token]])
        pieces.append(request.result.text.removeprefix("".join(pieces)))
    assert pieces == expected
    assert (request.result.text, request.result.finish_reason) == ("".join(expected), "stop")


def test_a_model_may_have_stop_strings_and_tokens_that_it_never_writes(tiny):
    (tiny.folder / "generation_config.json").write_text('{"suppress_tokens": [97], "stop_strings": "bb"}')
    request = Request([START], 99, Sampling(), [], folder_text(tiny.folder))
    while not request.done:
        request.take(np.float32([[2, 1]]) @ np.eye(259, dtype=np.float32)[[97, 98]])
    assert (request.result.token_ids, request.result.text) == ([98, 98], "")


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [8, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1]),
        ({"top_k": 2}, [2, 1, 0, 0]),
        ({"top_p": 0.81}, [4, 2, 1, 0]),
        ({"top_p": 0.1}, [1, 0, 0, 0]),
        ({"min_p": 0.3}, [2, 1, 0, 0]),
        ({"repetition_penalty": 3}, [2, 4, 2, 1]),
    ],
    ids=str,
)
def test_sampling_draws_the_right_shares(options, shares):
    sampling, random = Sampling(**{"temperature": 1} | options), np.random.default_rng(0)
    drawn = np.bincount([sampling.choose(np.log(np.float32([8, 4, 2, 1])), [0], random) for _ in range(4000)], None, 4)
    np.testing.assert_allclose(drawn / 4000, np.divide(shares, sum(shares)), atol=0.025)
    assert not drawn[np.equal(shares, 0)].any()


def test_wrong_arguments_are_named(tiny):
    model = srt.LanguageModel(tiny.folder, context=8)
    for prompt, options, message in (
        ("x" * 8, {}, "The prompt has 9 tokens, but the model's context holds 8"),
        ([1, 259], {}, "token id 259"),
        (["a", "b"], {}, "use generate_batch"),
        ("x", {"temperature": float("nan")}, "temperature must be"),
        ("x", {"top_p": 1.5}, "top_p must be"),
        ("x", {"stop": [""]}, "stop must be"),
        ("x", {"max_tokens": -1}, "max_tokens must be"),
    ):
        with pytest.raises(srt.ArgumentError, match=message):
            model.stream(prompt, **options)
    assert len(model.generate("xxx").token_ids) == 5 and model.generate("x", max_tokens=0).token_ids == []


def test_a_conversation_in_the_terminal(tiny):
    (tiny.folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf" + TEMPLATE.encode())
    command = [sys.executable, "-m", "shortrt", "generate", "--model", tiny.folder, "--chat", "--tokens=4", "--json"]
    done = subprocess.run(command, input="\ufeffhi\r\n\nmore\n".encode(), capture_output=True, timeout=300)
    first, second = (json.loads(line)["token_ids"] for line in done.stdout.splitlines())
    assert first == greedy(tiny, list(b"u:hi;a:"), 4)
    answer = srt.LanguageModel(tiny.folder).generate([{"role": "user", "content": "hi"}], max_tokens=4).text
    assert second == greedy(tiny, list(f"u:hi;a:{answer};u:more;a:".encode()), 4)
