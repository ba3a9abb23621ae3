"""PTX of the tests' own, launched through CUDA's driver API on the stand-in, in a process apart."""

import ctypes
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
from standins import building, counting, running


def module(body, arrays=1, before=""):
    """The kernel `k`. It has the addresses of its arrays in %at0 and so on, and its thread's number in %t and %i."""
    parameters = ", ".join(f".param .u64 array{at}" for at in range(arrays))
    loads = "".join(f"ld.param.u64 %at{at}, [array{at}]; " for at in range(arrays))
    return f""".version 8.0
        .target sm_90
        .address_size 64
        {before}
        .visible .entry k({parameters}) {{
            .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %i; .reg .b64 %d<8>, %at<8>;
            {loads}
            mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mad.lo.u32 %i, %r0, %r1, %t;
            {body}
            ret;
        }}"""


class Outcome(NamedTuple):
    status: int  # the first that is not 0
    rules: str  # that were broken
    arrays: list
    launches: list


class Failure(Exception):
    pass


def call(name, *arguments):
    if status := getattr(ctypes.CDLL(building.LIBRARIES["cuda"]), name)(*arguments):
        raise Failure(status)


def created(name, *arguments):
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


def allocate(given):
    """A copy of an array in memory that both sides reach, or so many fresh bytes."""
    size = given if isinstance(given, int) else given.nbytes
    memory = np.frombuffer(
        (ctypes.c_char * size).from_address(created("cuMemAllocManaged", c_size_t(size), 1).value), "u1"
    )
    if isinstance(given, int):
        return memory
    memory = memory.view(given.dtype).reshape(given.shape)
    memory[...] = given
    return memory


def load(text):
    return created("cuModuleGetFunction", created("cuModuleLoadDataEx", text.encode(), 0, None, None), b"k")


def pointers(arrays):
    addresses = [c_void_p(array.ctypes.data) for array in arrays]
    return (ctypes.POINTER(c_void_p) * len(arrays))(*map(ctypes.pointer, addresses))


def launch(stream, arrays, text, blocks=1, threads=32, shared=0):
    call("cuLaunchKernel", load(text), blocks, 1, 1, threads, 1, 1, shared, stream, pointers(arrays), None)


class KernelNode(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("sizes", c_uint * 7), ("arguments", c_void_p), ("extra", c_void_p))


def launch_graph(stream, arrays, text, dependencies):
    """Node n is the kernel, on the first array and on element n of the second."""
    graph, function, nodes = created("cuGraphCreate", 0), load(text), []
    for at, earlier in enumerate(dependencies):
        arguments, after = (
            pointers([arrays[0], arrays[1][at:]]),
            (c_void_p * len(earlier))(*(nodes[n] for n in earlier)),
        )
        node = KernelNode(function, (1, 1, 1, 1, 1, 1, 0), ctypes.addressof(arguments))
        nodes.append(created("cuGraphAddKernelNode", graph, after, c_size_t(len(earlier)), byref(node)))
    call("cuGraphLaunch", created("cuGraphInstantiate", graph, None, None, c_size_t(0)), stream)


def _attempt(submit, given, text, options):
    ctypes.CDLL(building.build("cuda"))
    call("cuCtxSetCurrent", created("cuDevicePrimaryCtxRetain", c_int(0)))
    arrays, status = list(map(allocate, given)), 0
    with tempfile.NamedTemporaryFile() as rules, counting.counting() as launches:
        os.environ[running.RULES] = rules.name
        try:
            submit(stream := created("cuStreamCreate", 0), arrays, text, **options)
            call("cuStreamSynchronize", stream)
        except Failure as failure:
            (status,) = failure.args
        broken = Path(rules.name).read_text()
    return Outcome(status, broken, arrays, launches)


@contextmanager
def process():
    """Gives a function that launches a kernel. After a fault, all its later launches fail."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda text, *arrays, submit=launch, **options: pool.submit(
            _attempt, submit, arrays, text, options
        ).result(60)
