"""What the threads of a GPU's workgroup hand one another: words of 32 bits, by shuffles and matrix instructions."""

from collections.abc import Sequence
from functools import singledispatch

from shortrt.kernels.language.values import Value, listed, vector_type
from shortrt.kernels.targets.matrices import Call


def recast(x: Value, element: str) -> Value:
    """The same bits as another type of that width."""
    return x if x.element == element else x.cast("bitcast", element)


def to_words(x: Value) -> list[Value]:
    """A number of any type as one i32, or as two with the low one first."""
    bits = int(x.element[1:])
    x = recast(x, f"i{bits}")
    if bits == 64:
        return [x.cast("trunci", "i32"), (x >> 32).cast("trunci", "i32")]
    return [x if bits == 32 else x.cast("extui", "i32")]


def from_words(words: Sequence[Value], element: str) -> Value:
    bits, x = int(element[1:]), words[0]
    if bits == 64:
        x = x.cast("extui", "i64") | words[1].cast("extui", "i64") << 32
    return recast(x.cast("trunci", f"i{bits}") if bits < 32 else x, element)


def exchange(x: Value, distance: int, subgroup: int) -> Value:
    """What the lane has whose number differs from this one's by the bits of `distance`. All lanes must take part."""
    k, words = x.code, []
    for word in to_words(x):
        theirs, given = k.fresh("i32"), listed([word, k.lift(distance, "i32"), k.lift(subgroup, "i32")])
        k.lines.append(f"{theirs}, {theirs}_exists = gpu.shuffle xor {given} : i32")
        words.append(theirs)
    return from_words(words, x.element)


@singledispatch
def multiply_matrices(call: Call, first: list[Value], second: list[Value], sums: list[Value]) -> list[Value]:
    """A lane's sums after one matrix instruction, given its words of the factors. Tests register their own calls."""
    k = sums[0].code

    def as_operand(words: list[Value]) -> Value:
        whole = k.vector(words)
        return whole if call.element == "i32" else whole.reinterpret(call.element, 2 * len(words))

    if call.in_vectors:
        modifiers = [k.lift(0, "i32")] * call.modifiers
        given = [as_operand(first), as_operand(second), k.vector(sums), *modifiers]
        result = k.instruction(call.name, "f32", len(sums), *given)
        return [result[at] for at in range(len(sums))]
    kind = f"!llvm.struct<({listed([vector_type('f32', 1)] * len(sums))})>"
    result = k.instruction(call.name, kind, 1, *(as_operand([word]) for word in first + second), *sums)
    return [k.op(f"llvm.extractvalue {result}[{at}] : {kind}", "f32") for at in range(len(sums))]
