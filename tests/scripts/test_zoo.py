import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import zoo
from architectures.catalogue import ARCHITECTURES

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_dynamic_axes_are_unequal_and_change_after_the_example(architecture):
    numbers = [number for each in architecture.inputs for number in (*each.axes, each.below, each.copies)]
    tiny, usual = architecture.tiny, architecture.usual
    assert set(tiny.axes) == set(usual.axes) == {number for number in numbers if isinstance(number, str)}
    others = tiny.runs()
    example = others.pop(tiny.example())
    assert tiny.dynamic
    assert all(example[name] not in (1, *(run[name] for run in others)) for name in tiny.dynamic)
    assert all(len({run[name] for name in tiny.dynamic}) == len(tiny.dynamic) for run in (example, *others))
    # The benchmark gives the large inputs to the usual export.
    assert architecture.large
    assert all(name in usual.dynamic and size > usual.axes[name][0] for name, size in architecture.large.items())


@pytest.mark.slow
@needs_torch
def test_weights_are_seeded_and_not_trivial_and_masks_are_padded():
    from architectures.definition import Input
    from architectures.exporting import build

    unet = ARCHITECTURES["unet"]
    first, second = (build(unet, unet.tiny).state_dict() for _ in range(2))
    assert all(first[name].equal(second[name]) for name in first)
    assert all(first[f"down.0.1.{name}"].std() > 0.05 for name in ("weight", "bias", "running_mean", "running_var"))
    mask = Input("mask", (3, 9), "mask").draw({}, np.random.default_rng(0))
    assert mask[:, 0].tolist() == [1, 1, 1]
    assert mask[:, -1].tolist() == [1, 0, 0]


@pytest.mark.slow
@needs_torch
def test_an_export_that_onnx_runtime_gets_wrong_is_not_exportable(monkeypatch, tmp_path):
    from architectures import catalogue, exporting

    def write_another_model(export, network, *rest):
        network.head.bias.data += 1
        write_model(export, network, *rest)

    write_model = exporting.write_model
    monkeypatch.setattr(exporting, "write_model", write_another_model)
    monkeypatch.setattr(catalogue, "cache_folder", lambda: tmp_path)
    exporting.write(export := catalogue.Export("text_cnn", "torchscript", "fixed"))
    assert "ONNX Runtime disagrees with the network" in export.problem()


@pytest.mark.slow
@pytest.mark.needs_compiler
@needs_torch
def test_a_cached_export_needs_no_torch_and_can_be_found_wrong(monkeypatch, tmp_path):
    def run():
        words = ["text_cnn", "--exporter", "torchscript", "--shapes", "fixed", "--json", tmp_path / "zoo.json"]
        command = [sys.executable, "-X", "importtime", zoo.__file__, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        (record,) = json.loads((tmp_path / "zoo.json").read_text())
        return done.returncode, record["outcome"], " torch.nn\n" in done.stderr

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert run() == (0, "right", True)
    (path,) = tmp_path.glob("shortrt-zoo/tiny/text_cnn-torchscript-fixed/run1.npz")
    with np.load(path) as saved:
        arrays = dict(saved)
    np.savez(path, **arrays | {"output0": arrays["output0"] + np.float32(0.01)})
    assert run() == (1, "wrong", False)
