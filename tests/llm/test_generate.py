"""scripts/generate.py, on a tiny model whose tokens are bytes."""

import json

import pytest
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, processors

import shortrt as srt
from programs.llama import Checkpoint, Tokenizer

START = 256


@pytest.fixture
def tiny(make_llama):
    tiny = make_llama()
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": START, "</s>": 257, "<unk>": 258}
    library = Library(models.BPE(vocabulary, [], byte_fallback=True))
    library.add_special_tokens(["<s>", "</s>"])
    library.decoder = decoders.ByteFallback()
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    library.enable_truncation(8)  # as some files have it; a prompt must not be cut
    library.save(str(tiny.folder / "tokenizer.json"))
    return tiny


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
    assert list(report) == ["token_ids", "text", "prefill_tokens_per_second", "decode_tokens_per_second"]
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
    assert result.stderr.startswith("ArgumentError: The prompt has 641 tokens, but the model's context holds 640.")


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
        tokenizer.encode("hi", chat=True)
