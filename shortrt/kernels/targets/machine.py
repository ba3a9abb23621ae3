"""What a kernel is written for."""

from typing import NamedTuple


class Machine(NamedTuple):
    """What shortrt's kernels know of a device, and how they share out work on it. Any sizes give the right results."""

    lanes: int  # floats in a vector
    registers: int  # for vectors
    rows_per_block: int = 128  # of a product: they stay in the cache while the weights stream past
    tasks_per_worker: int = 4  # below 8
    winograd: int = 4  # the largest tile of results that a 3x3 convolution may use: 0, 2 or 4
    features: tuple[str, ...] = ()  # the instruction sets that a kernel may name
    rounds: bool = False  # the user lets products round their operands to bf16, which alone changes the results
    gpu: bool = False  # an item of work is a thread's, which has only 32-bit types and no subgroup operations
    index_bits: int = 64
    masks: bool = False  # masked loads and stores of vectors are as cheap as plain ones


GPU = Machine(lanes=4, registers=8, gpu=True)
