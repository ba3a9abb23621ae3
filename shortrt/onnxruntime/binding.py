"""Values that stay on their device from one run to the next."""

import ctypes
from math import prod
from typing import Any

import numpy as np

from shortrt.arrays.array import DeviceArray
from shortrt.arrays.creation import asarray
from shortrt.dtypes import Array, DType
from shortrt.errors import ArgumentError
from shortrt.onnxruntime.options import RefusesTheRest, refusal

_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class OrtValue(RefusesTheRest):
    """An ndarray or a DeviceArray, which is its `array`."""

    def __init__(self, array: Array | DeviceArray) -> None:
        self.array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        """On the CPU it shares the ndarray's memory."""
        return cls(numpy_obj if device_type == "cpu" else asarray(numpy_obj, device=f"{device_type}://{device_id}"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Any, element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """`element_type` is NumPy's, or ONNX's number."""
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type, device_id)

    def numpy(self) -> Array:
        """Its values on the host."""
        return np.asarray(self.array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def data_ptr(self) -> int:
        """Its address, if it holds a contiguous ndarray."""
        if not isinstance(self.array, np.ndarray) or not self.array.flags.c_contiguous:
            raise refusal("the address of a result or of an array with gaps, but binds its OrtValue")
        return int(self.array.ctypes.data)

    def shape(self) -> list[int]:
        """The length of each axis."""
        return list(self.array.shape)

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        return f"tensor({_NAMES.get(self.array.dtype.name, self.array.dtype.name)})"

    def device_name(self) -> str:
        """ "cpu", or the name of a GPU's driver."""
        driver = self.array.device.uri.partition(":")[0] if isinstance(self.array, DeviceArray) else "local"
        return "cpu" if driver.startswith("local") else driver

    def is_tensor(self) -> bool:
        """It always is."""
        return True

    def update_inplace(self, values: Array | DeviceArray) -> None:
        """Write values of the same type and shape into it."""
        if (values.dtype, values.shape) != (self.array.dtype, self.array.shape):
            wanted, given = (f"{each.dtype}{list(each.shape)}" for each in (self.array, values))
            raise ArgumentError(f"An OrtValue of {wanted} cannot take {given}.\nMake one of that type and shape.")
        self.array[...] = values


class IOBinding(RefusesTheRest):
    """The inputs and outputs for `run_with_iobinding`. A DeviceArray may stand for any OrtValue."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, OrtValue] = {}
        self.targets: dict[str, OrtValue | None] = {}  # None where each run makes the output anew
        self.results: list[OrtValue] = []

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue | DeviceArray) -> None:
        """Each run reads what it holds then."""
        self.inputs[name] = ortvalue if isinstance(ortvalue, OrtValue) else OrtValue(ortvalue)

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Each run reads what the array holds then."""
        self.inputs[name] = OrtValue(arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        """Memory on the CPU, by its address."""
        self.inputs[name] = _at_address(device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | DeviceArray) -> None:
        """Each run writes into it."""
        self.targets[name] = ortvalue if isinstance(ortvalue, OrtValue) else OrtValue(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address on the CPU, the output stays on the session's device until it is read."""
        self.targets[name] = None if buffer_ptr is None else _at_address(device_type, element_type, shape, buffer_ptr)

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        """The same as ndarrays."""
        return [np.array(each.array) for each in self.results]

    def clear_binding_inputs(self) -> None:
        """Forget them."""
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forget them."""
        self.targets, self.results = {}, []

    def synchronize_inputs(self) -> None:
        """It has no effect, since arrays order their own reads and writes."""

    def synchronize_outputs(self) -> None:
        """It has no effect, since arrays order their own reads and writes."""


def _dtype(element_type: Any) -> DType:
    from shortrt.compiler.frontends.onnx.sessions import dtype_of

    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _at_address(device_type: str, element_type: Any, shape: Any, address: int) -> OrtValue:
    if device_type != "cpu":
        raise refusal(f"bindings to an address on {device_type}, but binds a DeviceArray from from_dlpack()")
    memory = (ctypes.c_char * (prod(shape) * _dtype(element_type).itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), _dtype(element_type)).reshape(shape))
