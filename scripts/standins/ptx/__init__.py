"""PTX as C, with the meaning that NVIDIA's manual of the PTX ISA gives it.

Each form of an instruction becomes a function over the 32 lanes of a warp, and a kernel becomes a table of those.
There are only some hundreds of forms, which are optimised once. So even a long kernel compiles in a moment.
The stand-in starts this in a bare interpreter, so it uses only the standard library.
"""
