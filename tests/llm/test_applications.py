"""What an application needs: tools, JSON, log-probabilities, streams, many callers at once, and saved models."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import shortrt as srt
from shortrt.formats.vmfb.cpu import has_feature

from support import check_shaders

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "tags": {"type": "array", "maxItems": 2}},
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
}
SCHEMA["properties"]["tags"]["items"] = {"enum": ["é", None]}
SCHEMA["properties"]["age"] = {"type": "integer", "minimum": 3, "maximum": 17}
LETTERS = {"type": "string", "pattern": "^[a-z]{600}$"}  # which makes a random model write whole characters


@pytest.fixture
def model(of_bytes):
    return srt.LanguageModel(of_bytes.folder)


@pytest.mark.parametrize("seed", range(5))
def test_the_text_fits_a_schema(model, seed):
    result = model.generate("x", schema=SCHEMA, temperature=2, top_k=50, seed=seed, max_tokens=200)
    assert result.finish_reason == "stop"
    jsonschema.validate(json.loads(result.text), SCHEMA)
    assert model.generate("x", schema=SCHEMA, max_tokens=5).finish_reason == "length"


def test_schemas_that_cannot_be_followed(model):
    for options, message in (
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "nothing"}}, "cannot be followed"),
        ({"schema": {"const": object()}}, "cannot be followed"),
        ({"schema": {"enum": [2**53 + 1]}}, "not exact"),
        ({"schema": {"type": "integer", "minimum": 2**60}}, "not exact"),
        ({"schema": "{}"}, "as a dict"),
        ({"schema": {}, "stop": "}"}, "Leave out stop"),
    ):
        with pytest.raises(srt.ArgumentError, match=message):
            model.generate("x", **options)


def test_a_schema_that_spells_a_special_token_or_spans_64_bits(model):
    marker = next(iter(model._text.unseen.values()))
    assert json.loads(model.generate("x", schema={"const": [marker]}).text) == [marker]
    wide = {"type": "integer", "minimum": 2**53 - 1, "maximum": 2**63 - 1}
    jsonschema.validate(json.loads(model.generate("x", schema=wide).text), wide)


def test_a_prompt_is_never_lost_in_silence(of_bytes):
    (of_bytes.folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    model = srt.LanguageModel(of_bytes.folder)
    for prompt, message in ((b"hi", "A prompt must be text"), ([{"role": "user", "text": "hi"}], "has 'text' but no")):
        with pytest.raises(srt.ArgumentError, match=message):
            model.generate(prompt)
    with pytest.warns(UserWarning, match="no place for tools"):
        model.generate([{"role": "user", "content": "hi"}], tools=[{"name": "a"}], max_tokens=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_from_the_command(of_bytes, generate, tmp_path, encoding):
    (path := tmp_path / "schema.json").write_text(json.dumps({"const": "é"}, ensure_ascii=False) + "\r\n", encoding)
    assert json.loads(generate("--model", of_bytes.folder, "--prompt", "x", "--schema", path).stdout) == "é"


def test_log_probabilities_are_the_models_own(of_bytes, model):
    result = model.generate(prompt := [256, 5, 6], max_tokens=4, logprobs=2, temperature=5, seed=0)
    scores = of_bytes.logits(prompt + result.token_ids)[2:-1]
    expected = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    for token, step, row in zip(result.token_ids, result.logprobs, expected, strict=True):
        assert step == pytest.approx({at: row[at] for at in (token, *row.argsort()[-2:])}, abs=1e-4)
    assert (result.prompt_tokens, model.generate(prompt, max_tokens=1).logprobs) == (3, None)
    assert [len(step) for step in model.generate(prompt, max_tokens=2, logprobs=0).logprobs] == [1, 1]


def test_tokenize_and_detokenize(model):
    assert model.tokenize("é" * 999) == [256, *"é".encode() * 999]
    assert [model.detokenize(ids) for ids in ([256, 195, 169], np.array([97]), [])] == ["é", "a", ""]
    for ids in ([259], [-1], "a"):
        with pytest.raises(srt.ArgumentError):
            model.detokenize(ids)


def test_tools_and_arguments_reach_the_template(of_bytes):
    (of_bytes.folder / "chat_template.jinja").write_text(
        "{{ tools | tojson }}{{ thinks }}{{ messages[0].content + '.' }}"
    )
    model, tools = srt.LanguageModel(of_bytes.folder), [{"name": "é"}]
    for options, text in (
        ({}, "null."),
        ({"tools": tools, "template_args": {"thinks": False}}, '[{"name": "é"}]False.'),
    ):
        options |= {"max_tokens": 2, "logprobs": 0}
        assert model.generate([{"role": "assistant"}], **options) == model.generate(
            list(text.encode()), max_tokens=2, logprobs=0
        )
    for prompt, options in (("text", {"tools": tools}), ([{"role": "user"}], {"template_args": {"messages": []}})):
        with pytest.raises(srt.ArgumentError, match="as the prompt"):
            model.generate(prompt, **options)


def test_a_closed_or_forgotten_stream_stops(model, computed):
    counts = computed(model)
    for end in (lambda stream: stream.close() or list(stream), lambda stream: []):
        stream = model.stream("a", schema=LETTERS, max_tokens=600)
        assert next(stream) and end(stream) == []
        del stream
        counts.clear()
        model.generate("b", max_tokens=200)
        assert counts[-100:] == [1] * 100


def test_a_slow_reader_misses_nothing_and_holds_nobody_up(model):
    options = {"schema": LETTERS, "max_tokens": 150}
    streams = [model.stream([256, at], **options) for at in range(20)]
    firsts = [next(stream) for stream in streams]
    expected = model.generate_batch([[256, at] for at in range(20)], **options)
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == [
        x.text for x in expected
    ]


def test_tasks_share_steps_and_may_be_cancelled(model, computed):
    options = {"schema": LETTERS, "max_tokens": 100}
    expected, counts = [model.generate(prompt, **options).text for prompt in "abc"], computed(model)

    async def read(prompt):
        return "".join([piece async for piece in model.stream(prompt, **options)])

    async def main():
        *tasks, doomed = (asyncio.create_task(read(prompt)) for prompt in "abcd")
        await asyncio.sleep(0)
        doomed.cancel()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == expected and max(counts) >= 3


def test_threads_join_one_batch(model, computed):
    expected, counts = [model.generate([at], max_tokens=300) for at in range(4)], computed(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda at: model.generate([at], max_tokens=300), range(4))) == expected
    assert 4 in counts


def test_a_failure_of_the_device_ends_only_one_caller(model, monkeypatch):
    main, expected = model._scheduler._sequences._call, model.generate("a", schema=LETTERS, max_tokens=200).text

    def fail_when_long(tokens, *others):
        if len(tokens) > 99:
            raise srt.DeviceError("out of memory")
        return main(tokens, *others)

    monkeypatch.setattr(model._scheduler._sequences, "_call", fail_when_long)
    first = next(stream := model.stream("a", schema=LETTERS, max_tokens=200))
    with pytest.raises(srt.DeviceError):
        model.generate("b" * 500)
    assert first + "".join(stream) == expected


def test_ctrl_c_leaves_the_model_usable(model, monkeypatch):
    main, interrupted = model._scheduler._sequences._call, threading.Event()
    expected = model.generate("a", max_tokens=9)

    def interrupt(*given):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(30)
        return main(*given)

    monkeypatch.setattr(model._scheduler._sequences, "_call", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate("b", max_tokens=600)
    interrupted.set()
    assert model.generate("a", max_tokens=9) == expected


def test_python_exits_while_a_stream_runs(of_bytes):
    stream = "stream('a', max_tokens=600, schema={'type': 'string', 'minLength': 500})"
    code = f"import shortrt; s = shortrt.LanguageModel({str(of_bytes.folder)!r}).{stream}; next(s)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_saved_model_needs_nothing_else(of_bytes, tmp_path):
    (of_bytes.folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    model, chat = srt.LanguageModel(of_bytes.folder, quantize="q8_0"), [{"role": "user", "content": "a"}]
    model.save(folder := tmp_path / "saved")
    expected = model.generate(chat, max_tokens=9)
    model.save(folder)
    shutil.rmtree(of_bytes.folder)
    code = f"""import sys; sys.modules.update(dict.fromkeys(("iree.compiler", "onnx", "onnx_ir", "huggingface_hub")))
import shortrt; print(ascii(shortrt.LanguageModel({str(folder)!r}).generate({chat}, max_tokens=9)))"""
    environment = os.environ | {"SHORTRT_CACHE": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == ascii(expected) + "\n"


def test_saving_destroys_nothing_and_damage_is_named(of_bytes, model, tmp_path):
    with pytest.raises(srt.ArgumentError, match="holds other files"):
        model.save(of_bytes.folder)
    model.save(tmp_path)
    with pytest.raises(srt.ArgumentError, match="is a saved model"):
        srt.LanguageModel(tmp_path, quantize="q8_0")
    for facts, message in (({"version": 2}, "version 2"), ({"version": 1}, "not saved completely")):
        (tmp_path / "shortrt.json").write_text(json.dumps(facts))
        with pytest.raises(srt.LoadError, match=message):
            srt.LanguageModel(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize(("target", "needed"), [("cpu:x86-64", "sse2"), ("cpu:x86-64-v3", "avx2")])
def test_saving_for_an_older_cpu(of_bytes, tmp_path, target, needed, quantize):
    if not has_feature(needed):
        pytest.skip(f"this CPU lacks {needed}")
    model, ids = srt.LanguageModel(of_bytes.folder, quantize=quantize), list(range(200))
    model.save(tmp_path, target)
    saved = srt.LanguageModel(tmp_path)
    np.testing.assert_allclose(saved.logits(ids), model.logits(ids), atol=0.15 if quantize else 1e-4)
    first = saved.generate(ids * 2, max_tokens=3, logprobs=1)
    assert (
        srt.LanguageModel(tmp_path).generate(ids * 2 + first.token_ids[:2], max_tokens=1, logprobs=1).logprobs
        == first.logprobs[2:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu:neoverse-v2", "hip:gfx942", "cuda:sm_90", "vulkan:ampere"])
def test_saving_for_another_chip(of_bytes, tmp_path, target):
    srt.LanguageModel(of_bytes.folder, quantize="q4_0").save(tmp_path, target)
    if target.startswith("vulkan"):
        check_shaders(tmp_path / "model.vmfb")
    with pytest.raises(srt.LoadError, match=r"model\.vmfb"):
        srt.LanguageModel(tmp_path)


def test_only_the_hub_has_revisions(of_bytes):
    with pytest.raises(srt.ArgumentError, match="Leave out revision"):
        srt.LanguageModel(of_bytes.folder, revision="main")


@pytest.mark.slow
def test_bf16_is_near_float32_and_the_same_in_any_batch(of_bytes):
    model, ids = srt.LanguageModel(of_bytes.folder, precision="bf16"), list(range(100))
    expected = of_bytes.logits(ids)
    assert 1e-4 < np.linalg.norm(model.logits(ids) - expected) / np.linalg.norm(expected) < 0.02
    assert model.generate_batch([ids, [1]], logprobs=1)[0] == model.generate(ids, logprobs=1)


def test_what_needs_a_tokenizer_says_so(tiny, tmp_path):
    srt.LanguageModel(tiny.folder).save(tmp_path)
    for options, purpose in (({"stop": "a"}, "A stop string"), ({"schema": {"type": "null"}}, "A schema")):
        with pytest.raises(srt.LoadError, match=f"^{purpose} needs a tokenizer. The model was saved without .*$"):
            srt.LanguageModel(tmp_path).generate([1, 2], **options)
