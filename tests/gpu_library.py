"""A small library of tensors on CUDA or HIP that speaks DLPack, written from the protocol and apart from shortrt.

It works on a stream of its own, and each piece of its work starts late. Whoever does not wait sees old values.
"""

import ctypes
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np

DELAY_MICROSECONDS = 40_000
CODES = {"i": 0, "u": 1, "f": 2}
DELETER = ctypes.CFUNCTYPE(None, c_void_p)

# What each function is called by CUDA and by HIP. The real libcuda has the current forms of some under `_v2`.
NAMES = {
    "allocate": ("cuMemAlloc", "hipMalloc"),
    "allocate_host": ("cuMemHostAlloc", "hipHostMalloc"),
    "copy": ("cuMemcpyAsync", "hipMemcpyAsync"),
    "create_stream": ("cuStreamCreate", "hipStreamCreateWithFlags"),
    "wait": ("cuStreamSynchronize", "hipStreamSynchronize"),
    "create_event": ("cuEventCreate", "hipEventCreateWithFlags"),
    "record": ("cuEventRecord", "hipEventRecord"),
    "follow": ("cuStreamWaitEvent", "hipStreamWaitEvent"),
    "call": ("cuLaunchHostFunc", "hipLaunchHostFunc"),
}


class Managed(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
        *(("context", c_void_p), ("deleter", DELETER)),
    )


class Header(ctypes.Structure):
    """What comes before the tensor in a versioned capsule."""

    _fields_ = (("version", c_int32 * 2), ("context", c_void_p), ("deleter", DELETER), ("flags", c_uint64))


def python_function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


new_capsule = python_function("PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
capsule_pointer = python_function("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)
rename_capsule = python_function("PyCapsule_SetName", c_int, ctypes.py_object, ctypes.c_char_p)
VERSIONED, USED = b"dltensor_versioned", b"used_dltensor_versioned"


class Library:
    """On the first GPU, which shortrt must have opened on this thread. It never frees its memory."""

    def __init__(self, driver):
        from shortrt.hal.hip import _library

        self.is_hip = driver == "hip"
        self.place, self.default_stream = ((10, 0), 0) if self.is_hip else ((2, 0), 1)
        self.api, self.stream = ctypes.CDLL(_library() if self.is_hip else "libcuda.so.1"), c_void_p()
        self.do("create_stream", byref(self.stream), 1)  # one that the default stream does not wait for
        self.lent = {}  # the tensors that have been exported and not yet given back
        self.deleter = DELETER(self.lent.pop)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # a tensor may be given back at any later time

    def do(self, job, *arguments):
        name = NAMES[job][self.is_hip]
        function = getattr(self.api, f"{name}_v2" if job == "allocate" else name, None) or getattr(self.api, name)
        assert function(*arguments) == 0, name

    def copy_late(self, target, source, nbytes):
        self.do("call", self.stream, ctypes.CDLL(None).usleep, c_void_p(DELAY_MICROSECONDS))
        kind = [4] * self.is_hip  # which has HIP tell the direction by the addresses
        self.do("copy", c_void_p(target), c_void_p(source), c_size_t(nbytes), *kind, self.stream)

    def pinned(self, count, dtype):
        address, nbytes = c_void_p(), count * np.dtype(dtype).itemsize
        self.do("allocate_host", byref(address), c_size_t(nbytes), 0)
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address.value), dtype)

    def wait(self):
        self.do("wait", self.stream)

    def tensor(self, values):
        """Its values have yet to arrive."""
        self.do("allocate", byref(address := c_void_p()), c_size_t(values.nbytes))
        tensor = Tensor(self, address.value, values.shape, [s // values.itemsize for s in values.strides], values.dtype)
        tensor.write(values)
        return tensor

    def from_dlpack(self, source, **request):
        assert source.__dlpack_device__() == self.place
        capsule = source.__dlpack__(stream=self.stream.value, max_version=(1, 0), **request)
        header = Header.from_address(pointer := capsule_pointer(capsule, VERSIONED))
        rename_capsule(capsule, USED)
        given = Managed.from_address(pointer + ctypes.sizeof(Header))
        assert (given.device_type, given.device_id) == self.place
        shape = given.shape[: given.ndim]
        strides = given.strides[: given.ndim] if given.strides else np.empty(shape, np.uint8).strides
        kind = next((kind for kind, code in CODES.items() if code == given.code), "V")
        tensor = Tensor(self, given.data + given.byte_offset, shape, strides, np.dtype(f"{kind}{given.bits // 8}"))
        tensor.code, tensor.flags = given.code, header.flags
        tensor.give_back = lambda: header.deleter(pointer)
        return tensor


class Tensor:
    def __init__(self, library, address, shape, strides, dtype):
        """Strides count elements."""
        self.library, self.address, self.shape, self.strides, self.dtype = library, address, shape, strides, dtype
        self.code, self.flags = CODES.get(dtype.kind), 0
        self.count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))

    def view(self, offset, shape, strides):
        return Tensor(self.library, self.address + offset * self.dtype.itemsize, shape, strides, self.dtype)

    def write(self, values):
        """Queue that, for a tensor without gaps."""
        host = self.library.pinned(self.count, self.dtype)
        host[...] = np.ravel(values)
        self.library.copy_late(self.address, host.ctypes.data, host.nbytes)

    def start_reading(self):
        """Gives an ndarray that has the values once the stream is idle."""
        host = self.library.pinned(self.count, self.dtype)
        self.library.copy_late(host.ctypes.data, self.address, host.nbytes)
        return np.lib.stride_tricks.as_strided(host, self.shape, [s * host.itemsize for s in self.strides])

    def tolist(self):
        values = self.start_reading()
        self.library.wait()
        return values.tolist()

    def __dlpack_device__(self):
        return self.library.place

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        library, rank = self.library, len(self.shape)
        assert max_version[0] == 1 and not copy and dl_device in (None, library.place)
        assert stream not in ((1, 2) if library.is_hip else (0,))
        if stream != -1:
            library.do("create_event", byref(event := c_void_p()), 0)
            library.do("record", event, library.stream)
            library.do("follow", c_void_p(library.default_stream if stream is None else stream), event, 0)

        memory = (ctypes.c_char * (ctypes.sizeof(Header) + ctypes.sizeof(Managed)))()
        header, given = Header.from_buffer(memory), Managed.from_buffer(memory, ctypes.sizeof(Header))
        header.version, header.flags, header.deleter = (1, 0), self.flags, library.deleter
        given.data, given.byte_offset = self.address - self.address % 256, self.address % 256
        given.device_type, given.device_id = library.place
        given.ndim, given.code, given.bits, given.lanes = rank, self.code, 8 * self.dtype.itemsize, 1
        given.shape, given.strides = (c_int64 * rank)(*self.shape), (c_int64 * rank)(*self.strides)
        library.lent[ctypes.addressof(memory)] = header, given
        return new_capsule(ctypes.addressof(memory), VERSIONED, None)
