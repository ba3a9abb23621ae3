"""What a kernel is written for."""

from typing import NamedTuple

from shortrt.kernels.targets.matrices import Matrix

# In place of a dot product's name: kernels are planned for it but spell it out, so that any CPU can test them.
SPELLED_OUT = "spelled out"


class Instructions(NamedTuple):
    """LLVM's names for the instructions that it does not find by itself, each on whole vectors. Empty if it lacks."""

    dot_bytes: str = ""  # sums of four u8 times i8, added to an i32
    dot_signed: str = ""  # sums of four i8 times i8, added to an i32
    square_signed: str = ""  # two rows of eight i8 times two such columns, added to a square of four i32
    wide_products: str = ""  # of half a vector of i8 times another, as i16
    wide_pairs: str = ""  # sums of two neighbours, in twice their bits
    dot_bf16: str = ""  # sums of two bf16 times bf16, added to an f32
    short_pairs: str = ""  # sums of two i16 times i16, as i32
    byte_pairs: str = ""  # sums of two u8 times i8, as i16 that saturate
    byte_signs: str = ""  # each i8 with the sign of another
    pick_bytes: str = ""  # for each byte, the one that it names among the 16 around it in another vector
    pick_words: str = ""  # for each of 16 lanes, the i32 that it names in two such vectors
    square_root: str = ""  # correctly rounded, where LLVM would choose an estimate
    pause: str = ""  # for a thread that spins


class Workgroups(NamedTuple):
    """How the threads of a GPU may work together. The defaults are what every Vulkan device has."""

    threads: int = 128
    shared_bytes: int = 16 << 10
    is_cramped: bool = False  # Its matrix instructions take so many registers that a dynamic product keeps small tiles.
    side: int = 64  # the most rows or columns of a product's tile
    subgroup: int = 0  # threads that can shuffle, if any
    widest: int = 0  # bytes that one load may take, if more than an element
    matrix: Matrix | None = None
    limits_steps: bool = False  # lavapipe silently ends a thread's loops after 65,535 steps in all

    def portable(self) -> "Workgroups":
        """With nothing but shared memory and barriers."""
        return self._replace(side=64, subgroup=0, widest=0, matrix=None)


class Machine(NamedTuple):
    """What shortrt's kernels know of a device, and how they share out work on it. Any sizes give the right results."""

    lanes: int  # floats in a vector
    registers: int  # for vectors
    rows_per_block: int = 128  # of a product: they stay in the cache while the weights stream past
    tasks_per_worker: int = 4  # below 8
    winograd: int = 4  # the most results along an axis in a tile of Winograd's convolution
    rounds: bool = False  # the user lets products round their operands to bf16, which alone changes the results
    gpu: bool = False  # an item of work is a thread's or a workgroup's, and never a vector's
    workgroups: Workgroups | None = None  # Without them, each of a GPU's threads works alone.
    attributes: str = ""  # of each function, for LLVM
    index_bits: int = 64
    most_bytes: int = 0  # of one operand, if there is a limit
    masks: bool = False  # masked loads and stores of vectors are as cheap as plain ones
    adders: bool = False  # it can add two vectors in each cycle beside its two multiplications
    # Where a CPU has no instruction for these two, LLVM would call a library, and a kernel has none.
    whole_numbers: bool = True  # it rounds floats to whole numbers
    float16: bool = True  # it converts between float16 and float32
    register_name: str = ""  # in assembly, a vector register is this and its number
    instructions: Instructions = Instructions()
