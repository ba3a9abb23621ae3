"""The operators that the frameworks are translated to beside ONNX's, on a device and in the check's reference."""

import numpy as np
import onnx
import pytest

import shortrt as srt

from onnx_support import floats, made

pytestmark = pytest.mark.needs_compiler

RUNNING = {"Mul": np.multiply, "Max": np.maximum, "Min": np.minimum, "LogAddExp": np.logaddexp}


def test_running_and_from_start(device):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")
    steps = " ".join(f'{name} = ai.shortrt.Running<operator = "{name}", axis = 1>(rows)' for name in RUNNING)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18, "ai.shortrt": 1]>
        g (float[3, n] x, int64[2] i) => ({", ".join(f"float[2, n] {name}" for name in RUNNING)}) {{
            places = ai.shortrt.FromStart(i) rows = Gather(x, places) {steps}
        }}""")
    path = srt.compile(model, device)
    assert made(path).verdict == "match"
    program, x = srt.load(path, device), 1 + floats(3, 1500) / 50
    x[0, :2], x[0, 700], x[2, 1400] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        for ours, function in zip(program(x, [2, 0]), RUNNING.values(), strict=True):
            np.testing.assert_allclose(ours.numpy(), function.accumulate(x[[2, 0]].astype(float), 1), 1e-4)
    with pytest.raises(srt.ArgumentError, match="out of range in Gather"):
        program(x, [2, -1])[0].numpy()
