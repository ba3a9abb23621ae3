"""Helpers that tests, and the processes that they start, have in common."""

import hashlib
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import shortrt as srt
from shortrt.compiler import resolve_target
from shortrt.files import atomic_write
from shortrt.hal.device import backend_of
from shortrt.hal.runtime import rt

KIT = Path(__file__).with_name("kit.mlir")
PROGRAMS = Path(__file__).resolve().parent.parent / "programs"


def floats(count, start=0):
    return np.arange(start, start + count, dtype=np.float32)


def elsewhere_path(text, target, flags):
    name = hashlib.sha256(repr((text, list(flags), resolve_target(target))).encode()).hexdigest()[:32]
    return Path(os.environ["SHORTRT_CACHE"], "elsewhere", f"{name}.vmfb")


def compile_elsewhere(text, target, *flags):
    """The .vmfb that IREE's own compiler makes. It is kept in the cache's folder."""
    path = elsewhere_path(text, target, flags)
    if not path.exists():
        from iree.compiler import compile_str

        # For any later version of SPIR-V, its shaders are invalid.
        described = [flag.replace("spirv:v1.6", "spirv:v1.3") for flag in resolve_target(target).flags]
        compiled = compile_str(text, extra_args=[*described, *flags])
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(compiled)
    return path


def shaders(vmfb):
    """The SPIR-V modules in a .vmfb. Each is a FlatBuffers vector of words, which follows its length."""
    found = re.finditer(rb"(.{4})\x03\x02\x23\x07\0.\x01\0", vmfb, re.DOTALL)
    return [vmfb[match.end(1) : match.end(1) + 4 * int.from_bytes(match[1], "little")] for match in found]


def vulkan_tool(name):
    import pytest

    if prefix := os.environ.get("SHORTRT_VULKAN_TOOLS"):
        return Path(prefix, "bin", name)
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def check_shaders(*programs):
    """Have spirv-val judge every shader of these .vmfb files."""
    found = [(path, shader) for path in programs for shader in shaders(path.read_bytes())]
    assert found
    for path, shader in found:
        command = [vulkan_tool("spirv-val"), "--target-env", "vulkan1.3", "-"]
        done = subprocess.run(command, input=shader, capture_output=True)
        assert done.returncode == 0, f"{path}: {done.stderr.decode()}"


def queues_calls(device):
    return not device.uri.startswith(("local-sync", "cuda", "hip"))


class Gate:
    """A producer of `array` that takes exactly as long as the test wants: a queued barrier behind a semaphore."""

    def __init__(self, array):
        self.device = device = array.device
        self.semaphore = backend_of(device).hal.create_semaphore(0)
        self.is_open = False

        def prepare(wait, signal):
            both = rt.HalFence(wait.timepoint_count + 1)
            both.extend(wait)
            both.insert(self.semaphore, 1)
            return backend_of(device).prepare_hal("device.queue.barrier", backend_of(device).ref, -1, both, signal, 0)

        backend_of(device).queue.submit("gate()", prepare, [], [array.storage], fallible=True)

    def open(self):
        if not self.is_open:
            self.is_open = True
            # From the device's own thread, as when real work ends.
            device, fence = self.device, rt.HalFence.create_at(self.semaphore, 1)
            backend_of(device).call_hal(
                "device.queue.barrier", backend_of(device).ref, -1, backend_of(device).queue.no_fence, fence, 0
            )

    def fail(self):
        self.is_open = True
        self.semaphore.fail("the gate broke")


@contextmanager
def pending(array):
    """Keep `array` unwritten until the block ends."""
    gate = Gate(array)
    try:
        yield gate
    finally:
        gate.open()


def load_kit(device, origin="shortrt"):
    if origin == "shortrt":
        return srt.load(KIT, device)
    flags = ["--iree-execution-model=async-external"] * (origin == "fenced")
    return srt.load(compile_elsewhere(KIT.read_text(), device, *flags), device)


def random_blocks(random, kind, rows, depth):
    """Random bytes of a GGUF type with small, finite scales, and the numbers that the `gguf` package makes of them."""
    import gguf

    code = gguf.GGMLQuantizationType[kind.upper()]
    count, size = gguf.GGML_QUANT_SIZES[code]
    blocks = random.integers(0, 256, (rows, depth // count, size), np.uint8)
    typical = {"q8_0": 70, "q6_k": 1400, "q4_k": 300, "q5_k": 600, "q3_k": 40, "iq4_nl": 70, "iq4_xs": 1300}
    size = typical.get(kind, 10) * depth**0.5
    if kind == "mxfp4":
        blocks[..., 0] = random.integers(-1, 2, blocks.shape[:2]) + 128 - int(np.log2(size))
    else:
        count = 4 if kind in ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k") else 2
        scales = blocks[..., -count:] if kind in ("q2_k", "q3_k", "q6_k") else blocks[..., :count]
        scales[...] = (random.normal(size=(*blocks.shape[:2], count // 2)) / size).astype("f2").view(np.uint8)
    return blocks.reshape(rows, -1), gguf.dequantize(blocks.reshape(rows, -1), code)
