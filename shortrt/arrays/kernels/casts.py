"""The kernel that gives elements another type, with NumPy's values."""

import ml_dtypes
import numpy as np

from shortrt.dtypes import DType, kind
from shortrt.kernels.arithmetic.conversions import FLOAT32, FLOAT64, convert, register_type
from shortrt.kernels.arithmetic.floats import from_bits, to_bits
from shortrt.kernels.language.host import Host
from shortrt.kernels.language.kernel import Kernel
from shortrt.kernels.language.values import Value, ceil_div
from shortrt.kernels.targets.machine import Machine

_RUN = 1 << 14  # elements in an item on a CPU
_REACH_SUBNORMALS = (FLOAT32, np.dtype(ml_dtypes.bfloat16))  # those of float32


def module(machine: Machine, given: DType, wanted: DType) -> str:
    """`cast(source, target)` takes both as integers of their elements' sizes."""
    host, k = Host(machine), Kernel("cast", machine, typed=True)
    tensors = [host.tensor((None,), f"i{8 * each.itemsize}") for each in (given, wanted)]
    source, (count,) = k.input(tensors[0])
    target = k.update(tensors[1]).pointer

    def cast(at: Value, lanes: int) -> None:
        (target + at).put(_converted((source + at).get(lanes), given, wanted))

    if machine.gpu:
        cast(k.distribute(count, work=1), 1)
    else:
        start = k.distribute(ceil_div(count, _RUN), work=_RUN) * _RUN
        end = k.at_most(start + _RUN, count)
        for at in k.range(start, tail := end - end % k.lanes, k.lanes):
            cast(at, k.lanes)
        for at in k.range(tail, end):
            cast(at, 1)
    host.begin("public @cast", tensors, tensors[1:], "", "iree.abi.output = 0 : index")
    host.end(*host.call(k))
    return host.text()


def _converted(bits: Value, given: DType, wanted: DType) -> Value:
    """From the bits of an element to those of the other type."""
    k = bits.code
    x = k.compare("ne", bits, 0) if kind(given) == "b" else from_bits(bits) if register_type(given)[0] == "f" else bits
    if given == FLOAT64 and wanted in _REACH_SUBNORMALS:
        y = convert(k, _to_single(x), FLOAT32, wanted)
    elif wanted == FLOAT64 and given in _REACH_SUBNORMALS:
        y = _to_double(convert(k, x, given, FLOAT32))
    else:
        y = convert(k, x, given, wanted)
    return y.cast("extui", "i8") if kind(wanted) == "b" else to_bits(y) if y.is_float else y


def _to_single(x: Value) -> Value:
    """A device may flush a subnormal float32 to zero, so its steps are counted in the low bits of a sum."""
    k, size = x.code, abs(x)
    steps = to_bits(size + 2.0**-97).cast("trunci", "i32")
    sign = (to_bits(x) >> 32).cast("trunci", "i32") & -(2**31)
    return k.select(k.compare("olt", size, 2.0**-126), from_bits(steps | sign), x.cast("truncf", "f32"))


def _to_double(x: Value) -> Value:
    """For the same reason a subnormal is read as a count of steps."""
    k, bits = x.code, to_bits(x)
    steps = bits & 2**31 - 1
    small = to_bits(steps.cast("sitofp", "f64") * 2.0**-149) | (bits ^ steps).cast("extui", "i64") << 32
    return k.select(k.compare("ult", steps, 1 << 23), from_bits(small), x.cast("extf", "f64"))
