"""What the tests of PyTorch share."""

import numpy as np
import pytest

from shortrt.compiler.driver import provenance

torch = pytest.importorskip("torch")
nn = torch.nn


def same(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(ours), theirs.detach().numpy(), tolerance, tolerance, strict=True)


def made(vmfb):
    return provenance.read(vmfb.read_bytes())


def module(forward, **members):
    """An nn.Module of a function, whose tensors are its buffers."""
    result = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        result.register_buffer(name, member) if torch.is_tensor(member) else setattr(result, name, member)
    return result.eval()
