"""Finding, among Vulkan's devices, the GPU that a scheduler such as Ray has given to this process.

A scheduler hides the other GPUs from CUDA and HIP, and counts them as those do. Vulkan sees them all, in another order,
along with built-in and software ones.
"""

from collections.abc import Sequence

from shortrt.errors import DeviceError
from shortrt.hal.backend import DRIVERS
from shortrt.hal.vulkan import PhysicalDevice


def vulkan_uri(number: str, devices: Sequence[PhysicalDevice]) -> str:
    """The URI of the GPU that the scheduler calls `number`."""
    gpus = [device for device in devices if not device.software] or devices
    address = next(filter(None, (driver.visible_address() for driver in DRIVERS.values())), None)
    if address and any(gpu.address for gpu in gpus):
        found = [gpu for gpu in gpus if gpu.address == address]
        where = "at the PCI address {:04x}:{:02x}:{:02x}".format(*address)
    else:  # with no vendor's library to count them otherwise, the numbers only have to keep the workers apart
        found, where = [gpu for index, gpu in enumerate(gpus) if str(index) == number], f"number {number}"
    if not found:
        raise DeviceError(
            f"This worker was given the GPU {where}, which is not among the {len(gpus)} that Vulkan finds.\n"
            "Install the Vulkan driver of that GPU, or use the device 'cuda' or 'hip'."
        )
    return f"vulkan://{found[0].path}"
