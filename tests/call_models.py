"""The ONNX models that the tests of faults and of lent arguments share."""

from functools import cache

import numpy as np

import shortrt as srt

DIVISION = "(int32[n] a, int32[n] b) => (int32[n] ratio) { ratio = Div(a, b) }"
FEW, MANY = 16, 1 << 20  # elements of a call that runs on its caller's thread, and of one that is queued


def model_of(graph, **constants):
    """Each node has the name of its result."""
    from onnx_support import parse

    model = parse(graph, **constants)
    for node in model.graph.node:
        node.name = node.output[0]
    return model.SerializeToString()


def load_model(graph, device, **constants):
    return srt.loads(model_of(graph, **constants), device, check=False)


@cache
def divider(device):
    return load_model(DIVISION, device)


def operands(count):
    """A dividend, a divisor that leaves it as it is, and one that has a zero."""
    return np.arange(count, dtype=np.int32), np.ones(count, np.int32), np.arange(count, dtype=np.int32)
