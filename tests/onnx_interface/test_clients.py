"""Libraries that were written for ONNX Runtime, unchanged, with each module as `onnxruntime`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import clients
import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("client", clients.CLIENTS)
def test_a_client_gives_the_same_answers(client):
    if not find_spec(client):
        pytest.skip(f"{client} is not installed")

    def answers(module):
        command = [sys.executable, clients.__file__, client, module]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-1500:]
        return json.loads(done.stdout.splitlines()[-1])

    (texts, numbers), (expected_texts, expected) = answers("shortrt.onnxruntime"), answers("onnxruntime")
    assert texts == expected_texts and np.ptp(expected) > 0
    # A sample of speech has passed through many more layers than a score has.
    np.testing.assert_allclose(numbers, expected, atol=2e-3 if client == "piper" else 1e-4)
