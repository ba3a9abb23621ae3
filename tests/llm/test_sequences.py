"""What is kept of earlier sequences, and how much memory that takes."""

import pytest
from random_models import IDS, random_model

import shortrt as srt
from shortrt.llm import sequences

pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]


def saved(family, folder, **changes):
    random_model(family, **changes).save_pretrained(folder)
    return folder


def pages(model):
    return [len(pools.arrays[0]) for pools in model._scheduler._sequences._pools]


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3_5Text"])
def test_conversations_that_take_turns_keep_their_prefixes(family, tmp_path, computed):
    model, talks = srt.LanguageModel(saved(family, tmp_path)), [[at, *IDS[:200]] for at in range(3)]
    talks = [ids + model.generate(ids, max_tokens=70).token_ids for ids in talks]
    counts = computed(model)
    # The first goes on, the second has its last answer spelled otherwise, and the third asks again.
    prompts = [[*talks[0], 1, 2], [*talks[1][:199], 130, 130], talks[2][:201]]
    results = [model.generate(ids, max_tokens=1, logprobs=2) for ids in prompts]
    assert counts == ([3, 2, 1] if family == "Llama" else [3, 73, 73])
    assert results == [srt.LanguageModel(tmp_path).generate(ids, max_tokens=1, logprobs=2) for ids in prompts]


def test_a_window_keeps_only_its_window(tmp_path):
    model = srt.LanguageModel(saved("Mistral", tmp_path, max_position_embeddings=8192))
    model.generate(IDS * 20, max_tokens=600)
    assert pages(model)[0] <= 6 < 6600 // 128


def test_what_is_kept_stays_within_the_limit(tmp_path, monkeypatch, computed):
    monkeypatch.setattr(sequences, "KEPT_BYTES", 1 << 20)
    model = srt.LanguageModel(saved("Llama", tmp_path))
    for at in range(30):
        model.generate([at, *IDS], max_tokens=1)
    (pools,), counts = model._scheduler._sequences._pools, computed(model)
    assert pages(model)[0] * pools.page_bytes <= 1.5 * 2**20
    model.generate([28, *IDS], max_tokens=1)
    model.generate([0, *IDS], max_tokens=1)
    assert counts == [1, 256, 45]
