"""An epilogue's steps on the levels of a quantised model, which it holds as i32."""

from shortrt.kernels.arithmetic.floats import nearest_multiple
from shortrt.kernels.language.pointers import Address
from shortrt.kernels.language.values import Code, Value

TABLE = 256  # entries


def level(k: Code, x: Value, low: Value, high: Value, zero: Value) -> Value:
    """The nearest whole number between two that are, plus `zero`."""
    above = k.select(k.compare("ogt", x, low), x, low)  # NaN gives the lowest, as in ONNX Runtime
    bits, bits_of_zero = (nearest_multiple(each, 1)[1] for each in (k.at_most(above, high), k.lift(0)))
    return bits + (zero.cast("fptosi", "i32") - bits_of_zero)


def widen(k: Code, x: Value, scale: Value, offset: Value) -> Value:
    return ((x if x.is_float else x.cast("sitofp", "f32")) - offset) * scale


def entry(k: Code, place: Value, address: Value, least: Value) -> Value:
    """The byte at each place of a table, plus `least`."""
    if name := k.machine.instructions.pick_words:  # The table is four vectors.
        words, number = [(Address(address, "i32") + at * k.lanes).load() for at in range(4)], place >> 2
        halves = [k.instruction(name, "i32", k.lanes, a, number, b) for a, b in (words[:2], words[2:])]
        found = k.select(k.compare("ult", place, TABLE // 2), *halves) >> (place << 3 & 24) & 255
    else:
        found = Address(address, "u8").gather([place[lane].cast("index_cast", "index") for lane in range(k.lanes)])
    return found + least.cast("fptosi", "i32")
