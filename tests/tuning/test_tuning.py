"""Tuning keeps the fastest build that computes the same, and remembers it."""

import json
import logging
import os
import time
from unittest.mock import Mock

import numpy as np
import pytest

import shortrt as srt
from shortrt.checking.samples import as_samples
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver import cache
from shortrt.compiler.driver.recipes import Recipe
from shortrt.execution.function import caller_of
from shortrt.tuning import search as tuning
from shortrt.tuning import trial as tuning_trial
from shortrt.tuning.inputs import describe_samples

pytestmark = pytest.mark.needs_compiler

# Which real recipe is fastest depends on the CPU. Here the assertion costs two billion operations and the result
# eight, so a build without assertions wins on any machine, and a negative `x` shows which build was loaded.
COSTLY_ASSERTION = """
func.func @double(%x: tensor<8xf32> {iree.abi.name = "x"}, %w: tensor<1024x1024xf32> {iree.abi.name = "w"})
    -> tensor<8xf32> {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %zeros = arith.constant dense<0.0> : tensor<1024x1024xf32>
  %product = linalg.matmul ins(%w, %w : tensor<1024x1024xf32>, tensor<1024x1024xf32>)
      outs(%zeros : tensor<1024x1024xf32>) -> tensor<1024x1024xf32>
  %kept = flow.tensor.clone %product : tensor<1024x1024xf32>
  %corner = flow.tensor.load %kept[%first, %first] : tensor<1024x1024xf32>
  %head = tensor.extract %x[%first] : tensor<8xf32>
  %signed = arith.mulf %corner, %head : f32
  %positive = arith.cmpf ogt, %signed, %zero : f32
  cf.assert %positive, "x is negative"
  %y = arith.addf %x, %x : tensor<8xf32>
  return %y : tensor<8xf32>
}"""
SQUARE = """
func.func @square(%x: tensor<?xf64> {iree.abi.name = "x"}) -> tensor<?xf64> {
  %narrow = arith.truncf %x : tensor<?xf64> to tensor<?xf32>
  %y = arith.mulf %narrow, %narrow : tensor<?xf32>
  %wide = arith.extf %y : tensor<?xf32> to tensor<?xf64>
  return %wide : tensor<?xf64>
}"""
WRONG = Recipe("half precision", ("--iree-input-demote-f32-to-f16",))
CHECKED = Recipe("checked", ("--iree-opt-strip-assertions=false",))
UNCHECKED = Recipe("unchecked", ("--iree-opt-strip-assertions=true",))
BROKEN = Recipe("broken", ("--no-such-flag",))


@pytest.fixture
def own_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "shortrt")


def test_a_candidate_with_other_results_is_dropped_and_the_choice_is_remembered(own_cache, caplog):
    def tune(**options):
        caplog.clear()
        return tuning.tuned(SQUARE, srt.device(), recipes=[WRONG], **options)

    default = build(SQUARE, resolve_target("local-task"))
    assert tune() == default
    assert "Dropped the recipe 'half precision': its results differ" in caplog.text
    assert list(cache.folder().glob("*/*.vmfb")) == [default]
    (record,) = cache.folder().glob("tuning/*")
    assert json.loads(record.read_text()) == {"version": 1, "recipe": "default"}

    record.write_text('{"version": 1, "recipe": "half precision"}')
    assert tune() != default
    assert "Dropped" not in caplog.text
    record.write_text('{"version": 2, "recipe": "half precision"}')
    assert tune(budget=0) == default
    assert "Dropped" not in caplog.text


@pytest.mark.slow
def test_a_faster_candidate_wins(own_cache, caplog, monkeypatch):
    monkeypatch.setattr(tuning, "candidates", lambda *_: [CHECKED, UNCHECKED])
    x, w = np.arange(1, 9, dtype=np.float32), np.ones((1024, 1024), np.float32)
    with pytest.raises(srt.Error, match="x is negative"):
        srt.loads(COSTLY_ASSERTION)(-x, w).numpy()
    program = srt.loads(COSTLY_ASSERTION, tune={"w": w, "x": srt.asarray(x)})
    assert "Tuning chose the recipe 'unchecked'" in caplog.text
    np.testing.assert_array_equal(program(-x, w).numpy(), -2 * x)
    caplog.clear()
    srt.loads(COSTLY_ASSERTION, tune={"x": x, "w": w})
    assert [record.message.startswith("Tuning chose the recipe 'unchecked'") for record in caplog.records] == [True]


@pytest.mark.slow
def test_a_slower_candidate_loses(own_cache, caplog, monkeypatch):
    monkeypatch.setattr(tuning, "candidates", lambda *_: [CHECKED])
    x, w = np.arange(1, 9, dtype=np.float32), np.ones((1024, 1024), np.float32)
    program = srt.loads(COSTLY_ASSERTION, flags=["--iree-opt-level=O2"], tune=[x, w])  # O2 drops assertions
    assert "The recipe 'checked' takes" in caplog.text
    assert "Tuning chose the recipe 'default'" in caplog.text
    np.testing.assert_array_equal(program(-x, w).numpy(), -2 * x)


@pytest.mark.slow
def test_a_far_faster_candidate_does_not_multiply_the_defaults_runs(monkeypatch):
    setup = tuning_trial.Setup(COSTLY_ASSERTION.encode(), srt.device(), (), None, None)
    default, load = setup.build(None), setup.load
    samples = as_samples([np.ones(8, np.float32), np.ones((1024, 1024), np.float32)], "tune")
    calls = tuning_trial.default_calls(setup, default, samples)
    function = load(default)["double"]
    counted = Mock(wraps=function, _caller=caller_of(function))
    monkeypatch.setattr(type(setup), "load", lambda _, path: {"double": counted} if path == default else load(path))
    monkeypatch.setattr(tuning_trial, "_SECONDS", 0)
    assert tuning_trial.race(setup, calls, default, UNCHECKED) < 1
    assert 0 < counted.call_count < 10 * tuning_trial._FEWEST_ROUNDS


@pytest.mark.slow
def test_programs_with_state_or_writes(own_cache, caplog, programs, device):
    name = "counter" if device.uri == "local-task" else "cache_update"
    recipes = [BROKEN, Recipe("O2", ("--iree-opt-level=O2",))]
    assert srt.load(tuning.tuned(programs / f"{name}.mlir", device, recipes=recipes), device).functions
    assert "Dropped the recipe 'broken'" in caplog.text
    assert "The recipe 'O2' takes" in caplog.text


def test_a_process_that_crashes_or_hangs_is_survived():
    with pytest.raises(tuning.Crashed, match="crashed"):
        tuning.apart(None, 120, os.abort)
    with pytest.raises(tuning.Crashed, match="did not finish"):
        tuning.apart(None, 0.2, time.sleep, 600)


def test_samples_are_checked():
    with pytest.raises(srt.ArgumentError, match=r"Cannot tune: square\(\) has no argument named 'y'"):
        srt.loads(SQUARE, tune={"y": np.ones(3)})
    with pytest.raises(srt.ArgumentError, match="tune must be True, False or sample inputs"):
        srt.loads(SQUARE, tune="yes")


def test_samples_of_other_sizes_are_tuned_apart():
    samples = np.ones(3), [np.ones(4)], [[1, 2]], [[[1, 2]]], [[[1, 2, 3]]], [5], [6], {"x": 5}, None
    assert len({repr(describe_samples(each if each is None else as_samples(each, "tune"))) for each in samples}) == len(
        samples
    )
    assert describe_samples([np.ones(3)]) == describe_samples([np.zeros(3)])


@pytest.mark.parametrize(
    ("got", "expected", "same"),
    [
        (np.float32([100.001, 1e-3]), np.float32([100, 0]), True),
        (np.float32([100, 0.1]), np.float32([100, 0]), False),
        (np.float32([1e-8]), np.float32([2e-8]), False),
        (np.float64([1 + 1e-7]), np.float64([1]), False),
        (np.complex64([1 + 1e-6j]), np.complex64([1]), True),
        (np.float32([np.nan, np.inf, 0]), np.float32([np.nan, np.inf, 0]), True),
        (np.float32([np.nan, 1]), np.float32([1, 1]), False),
        (np.float32([np.inf, 1]), np.float32([np.nan, 1]), False),
        (np.int64([2**60 + 1]), np.int64([2**60]), False),
        (np.float32([1, 1]), np.float32([1]), False),
        (np.float32([]), np.float32([]), True),
    ],
)
def test_what_counts_as_the_same_result(got, expected, same):
    assert (tuning_trial._tolerances(got, expected) <= 1) == same
