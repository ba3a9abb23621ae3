"""CUDA works in the calling thread's current context, and IREE sets that only on the thread that opens the device."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial


def context_setter() -> Callable[[], object]:
    """A function that gives any thread the context that this one has now."""
    driver, context = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return partial(driver.cuCtxSetCurrent, context)
