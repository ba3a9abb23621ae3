"""A folder's tokenizer, chat template and end tokens, against transformers on the same folder."""

import itertools
import json

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import shortrt as srt
from shortrt.llm import chat
from shortrt.llm.folder_tokenizer import folder_text

MARKS = ["<unk>", "<s>", "</s>", "<|user|>"]
TEXTS = ["a b", " a  12", "a</s>b<|user|> b\n a", "<s>a [X] <new>  b<|endoftext|><bos>", "e\u0301 ab'S 日\r\n"]
TEMPLATE = """{{ bos_token }}{{ image_token }}{{ pad_token }}
{% set seen = namespace(count=0) %}
{% for m in messages %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}
{{ m.content if m.content is defined else m.tool_calls | tojson(false, 1) }}{{ m.thinking }}
    {% endgeneration %}
{{ eos_token }}
{% endfor %}
{{ dict(count=seen.count) }}{{ dict.fromkeys("ab") }}"""
CHAT = [
    {"role": "user", "content": "a b"},
    {"role": "assistant", "content": None, "reasoning": "b", "tool_calls": [{"name": "é<", "count": np.int8(1)}]},
]
SETTINGS = [
    {},
    {"legacy": True, "add_bos_token": False, "bos_token": "<s>", "pad_token": "[X]", "image_token": "<new>"},
    {"add_prefix_space": False, "split_special_tokens": True, "eos_token": "</s>", "bos_token": None},
    {"add_prefix_space": True, "additional_special_tokens": ["<new>"], "extra_special_tokens": {}},
    {
        "extra_special_tokens": {"image_token": "[X]"},
        "added_tokens_decoder": {
            "900": {"content": "</s>", "special": True, "normalized": False},
            "901": {"content": "<|user|>", "special": False, "normalized": False, "rstrip": True},
            "902": {"content": "<new>", "special": True, "normalized": False, "lstrip": True},
        },
    },
]
PIECES = {
    "llama": [None, "LlamaTokenizerFast", "CodeLlamaTokenizer", "PreTrainedTokenizerFast"],
    "mistral": ["LlamaTokenizer"],
    "phi3": ["LlamaTokenizer"],
    "gemma2": [None, "LlamaTokenizer"],
}
BYTES = {
    "llama": ["GPT2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizer"],
    "gpt2": [None],
    "qwen2": ["LlamaTokenizerFast"],
    "qwen3": [None, "PreTrainedTokenizerFast"],
}


def write(folder, family="llama", of_bytes=False, **settings):
    """tokenizer.json cuts text unlike any class does, so that it shows which of the two was followed."""
    space = "Ġ" if of_bytes else "▁"
    letters = pre_tokenizers.ByteLevel.alphabet() if of_bytes else [*(f"<0x{at:02X}>" for at in range(256)), *"▁ab12"]
    merges = [(space, "a"), (space, "b"), ("a", "b"), ("1", "2"), (space, space)]
    vocabulary = {token: at for at, token in enumerate([*MARKS[:3], *sorted(letters), *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=not of_bytes))
    if of_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel()])
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in MARKS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def reading(folder):
    text = folder_text(folder)
    return [(ids := text.encode(prompt), text.decode(ids)) for prompt in [*TEXTS, CHAT]]


def reading_of_transformers(folder):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [*map(theirs.encode, TEXTS), theirs.apply_chat_template(CHAT, return_dict=False)]
    return [(ids, theirs.decode(ids, skip_special_tokens=True)) for ids in prompts]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "of_bytes"), [*((each, False) for each in PIECES), *((each, True) for each in BYTES)]
)
def test_the_class_and_its_settings_decide_how_text_is_cut(tmp_path, family, of_bytes):
    for kind, settings in itertools.product((BYTES if of_bytes else PIECES)[family], SETTINGS):
        write(tmp_path, family, of_bytes, tokenizer_class=kind, **settings)
        assert reading(tmp_path) == reading_of_transformers(tmp_path), (kind, settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, SETTINGS[-1]], ids=["read", "superseded"])
def test_the_older_files_of_special_tokens(tmp_path, settings):
    write(tmp_path, tokenizer_class="LlamaTokenizer", eos_token="</s>", **settings)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|user|>", "pad_token": {"content": "[X]"}}')
    (tmp_path / "added_tokens.json").write_text('{"<new>": 900}')
    assert reading(tmp_path) == reading_of_transformers(tmp_path)


@pytest.mark.parametrize("is_inline", [False, True])
def test_files_saved_on_windows_read_the_same(tmp_path, is_inline):
    write(tmp_path, tokenizer_class="LlamaTokenizer", chat_template="\ufeff" + TEMPLATE.replace("\n", "\r\n"))
    expected = reading(tmp_path)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    if is_inline:
        (tmp_path / "chat_template.jinja").unlink()
    assert reading(tmp_path) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sanitize_control_tokens": True}, "has sanitize_control_tokens"),
        ({"fix_mistral_regex": True}, "has fix_mistral_regex"),
        ({"tokenizer_class": "BertTokenizer", "do_lower_case": True}, "has do_lower_case"),
        ({"added_tokens_decoder": [1]}, "Cannot read the tokenizer"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(tmp_path, settings, message):
    write(tmp_path, **settings)
    with pytest.raises(srt.LoadError, match=message):
        folder_text(tmp_path).encode("a")


def test_where_the_end_tokens_come_from(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": null, "text_config": {"eos_token_id": [1, 5]}}')
    assert folder_text(tmp_path).endings.tokens == [1, 5]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert folder_text(tmp_path).endings.tokens == [7]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "7"}')
    with pytest.raises(srt.LoadError, match="eos_token_id must be a list of token ids"):
        folder_text(tmp_path)


@pytest.mark.parametrize(
    "expression",
    [
        "messages.__class__.__mro__",
        "('{0.__class__.__mro__}' | attr('format'))(messages)",
        "namespace(__html__=1)",
        "dict.update(messages[0], role=1)",
        "dict['a'].b.c",
        "messages[0].content.tolist()",
    ],
)
def test_a_template_cannot_reach_python(expression):
    with pytest.raises(srt.LoadError, match="template failed"):
        chat.render("{{ " + expression + " }}", [{"role": "user", "content": np.zeros(1)}], {})


def test_a_jinja_with_known_escapes_is_not_used(monkeypatch):
    monkeypatch.setattr(chat, "version", lambda _: "3.1.5")
    chat._sandbox.cache_clear()
    with pytest.raises(srt.Error, match=r"jinja2>=3\.1\.6"):
        chat.render("a", CHAT, {})
