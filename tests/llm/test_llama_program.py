"""The compiled program against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import shortrt as srt
from programs.llama import Checkpoint

IDS = np.random.default_rng(1).integers(0, 259, 640, dtype=np.int32)


@pytest.fixture(scope="module")
def model(tiny):
    return Checkpoint(tiny.folder)


@pytest.fixture(scope="module")
def program(model, device):
    return srt.loads(model.source(device), device, parameters=model.parameters)


@pytest.fixture(scope="module")
def expected(tiny):
    return tiny.logits(IDS)


def unused_cache(model, device, positions, *sequences):
    """Full of NaN, which would spread to the scores if anything unwritten were read."""
    return srt.full((*sequences, *model.config.cache_shape(positions)), np.nan, np.float32, device=device)


def check(result, expected):
    np.testing.assert_allclose(result[0].numpy(), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 67, 640])
def test_prefill(model, program, device, expected, count):
    check(program.prefill(IDS[:count], 0, unused_cache(model, device, count)), expected[count - 1])


def test_decode_from_the_first_token(model, program, device, expected):
    cache = unused_cache(model, device, 70)
    for position in range(70):
        check(program.decode([int(IDS[position])], position, cache), expected[position])


def test_prefill_in_parts_and_decode_to_the_end_of_the_context(model, program, device, expected):
    cache = unused_cache(model, device, 640)
    for start, stop in [(0, 3), (3, 130), (130, 637)]:
        check(program.prefill(IDS[start:stop], start, cache), expected[stop - 1])
    for position in range(637, 640):
        check(program.decode(IDS[position : position + 1], position, cache), expected[position])


def test_sequences_take_turns_in_views_of_one_cache(tiny, model, program, device):
    cache = unused_cache(model, device, 25, 3)
    sequences = {2: IDS[:20], 0: IDS[20:31]}
    staged = device.memory().staged_bytes
    results = [(slot, len(ids) - 5, program.prefill(ids[:-4], 0, cache[slot])) for slot, ids in sequences.items()]
    for step in range(-4, 0):
        for slot, ids in sequences.items():
            position = len(ids) + step
            results.append((slot, position, program.decode(ids[position : position + 1], position, cache[slot])))
    assert device.memory().staged_bytes == staged
    for slot, position, result in results:
        check(result, tiny.logits(sequences[slot])[position])
    written = np.zeros(cache.shape, bool)
    for slot, ids in sequences.items():
        written[slot, ..., : len(ids), :] = True
    np.testing.assert_array_equal(~np.isnan(cache.numpy()), written)


def test_the_second_result_is_the_cache_itself(model, program, device):
    _, same = program.prefill(IDS[:3], 0, cache := unused_cache(model, device, 4))
    same.fill(7)
    assert (cache.numpy() == 7).all()


def test_an_earlier_position_rewinds(tiny, model, program, device):
    cache = unused_cache(model, device, 30)
    program.prefill(IDS[:30], 0, cache)
    check(program.decode([7], 10, cache), tiny.logits([*IDS[:10], 7])[-1])


@pytest.mark.parametrize(
    ("count", "position", "room", "message"),
    [
        (1, 8, 8, "position must lie inside the cache"),
        (1, -1, 8, "position must lie inside the cache"),
        (3, 6, 8, "do not fit in the cache"),
        (0, 0, 8, "between 1 and 640 ids"),
        (2, 639, 700, "past the model's context of 640"),
    ],
)
def test_what_does_not_fit_is_refused(model, program, device, expected, count, position, room, message):
    cache = unused_cache(model, device, room)
    with pytest.raises(srt.Error, match=message):
        (program.decode if count == 1 else program.prefill)(IDS[:count], position, cache)[0].wait()
    assert np.isnan(cache.numpy()).all()
    check(program.prefill(IDS[:4], 0, cache), expected[3])


@pytest.mark.parametrize("token", [259, -1, 2**31 - 1])
def test_an_id_outside_the_vocabulary_gives_nan(model, program, device, token):
    logits, _ = program.prefill([1, token, 2], 0, unused_cache(model, device, 3))
    assert np.isnan(logits.numpy()).all()


@pytest.mark.slow
def test_narrow_cpus_with_a_tied_model_of_awkward_sizes(make_llama):
    sizes = {"hidden_size": 12, "num_attention_heads": 3, "num_key_value_heads": None, "intermediate_size": 22}
    options = {"head_dim": None, "rope_scaling": None, "mlp_bias": False, "tie_word_embeddings": True}
    tiny = make_llama(lambda key: ml_dtypes.bfloat16, shards=1, num_hidden_layers=1, **sizes, **options)
    model = Checkpoint(tiny.folder)
    program = srt.loads(model.source("cpu:x86-64"), parameters=model.parameters)
    cache, expected = unused_cache(model, program.device, 56), tiny.logits(IDS[:56])
    check(program.prefill(IDS[:55], 0, cache), expected[54])
    check(program.decode(IDS[55:56], 55, cache), expected[55])


@pytest.mark.slow
def test_many_wide_heads_on_one_key_and_layers_of_different_types(make_llama):
    tiny = make_llama(
        lambda key: np.float32 if ".1." in key else np.float16,
        num_attention_heads=6,
        num_key_value_heads=1,
        head_dim=128,
    )
    model = Checkpoint(tiny.folder)
    program = srt.loads(model.source("local-task"), parameters=model.parameters)
    cache, expected = unused_cache(model, program.device, 150), tiny.logits(IDS[:150])
    check(program.prefill(IDS[:149], 0, cache), expected[148])
    check(program.decode(IDS[149:150], 149, cache), expected[149])


@pytest.mark.slow
def test_a_past_longer_than_a_driver_lets_a_loop_run(make_llama, device):
    model = Checkpoint(make_llama(max_position_embeddings=2**17, num_hidden_layers=1).folder)
    past = np.random.default_rng(2).normal(size=model.config.cache_shape(100_000)).astype(np.float32)
    past[:, 1, :, 66_000:] += 1
    program = srt.loads(model.source(device), device, parameters=model.parameters)
    on_cpu = srt.loads(model.source("local-task"), parameters=model.parameters).decode([1], 99_999, srt.asarray(past))
    check(program.decode([1], 99_999, srt.asarray(past, device=device)), on_cpu[0].numpy())
