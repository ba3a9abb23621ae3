"""Moving between registers, and converting between types."""

from standins.ptx.floats import flushed, limited
from standins.ptx.steps import Step, Writer, encoded, listed
from standins.ptx.syntax import TYPES, Type

_TO_WHOLE = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _move(step: Step) -> None:
    """Either side may be a list of parts, of which the first has the lowest bits."""
    (type,) = step.types
    results, sources = map(listed, step.operands)
    whole = type._replace(kind="u")
    part = type if len(sources) == 1 else TYPES[f"b{type.bits // len(sources)}"]
    with step.block():
        parts = (f"({whole.c}){step.bits(source, part)} << {at * part.bits}" for at, source in enumerate(sources))
        step.emit(f"{whole.c} whole = {' | '.join(parts)};")
        bits = type.bits // len(results)
        for at, result in enumerate(results):
            step.write(result, TYPES[f"b{bits}"], f"whole >> {at * bits}")


def _limits(type: Type) -> tuple[str, str]:
    return (f"INT{type.bits}_MIN", f"INT{type.bits}_MAX") if type.kind == "s" else ("0", f"UINT{type.bits}_MAX")


def _between_integers(step: Step, result: Type, source: Type) -> None:
    least, most = _limits(result)
    step.compute(result, f"MIN(MAX((__int128)a, {least}), {most})" if step.take("sat") else "a", source)


def _to_integer(step: Step, result: Type, source: Type) -> None:
    """It always saturates. A NaN gives 0, or only the top bit if either type has 64."""
    step.take("sat")
    least, most = _limits(result)
    whole = f"__builtin_{_TO_WHOLE[step.need(*_TO_WHOLE)]}({flushed('a', source) if step.take('ftz') else 'a'})"
    of_nan = f"({result.c})1 << {result.bits - 1}" if 64 in (result.bits, source.bits) else "0"
    beyond = f"0x1p{result.bits - (result.kind == 's')}"
    formula = f"a != a ? {of_nan} : {whole} <= {least} ? {least} : {whole} >= {beyond} ? {most} : ({result.c}){whole}"
    step.compute(result, formula, source)


def _to_float(step: Step, result: Type, source: Type) -> None:
    """Of two sources, the first goes to the upper half."""
    mode, flushes = step.take("rn", "rz", "rm", "rp", *_TO_WHOLE), step.take("ftz")
    value = flushed("a", source) if flushes and source.name == "f32" else "a"
    if mode in _TO_WHOLE:
        value = f"__builtin_{_TO_WHOLE[mode]}({value})"
    if flushes and result.name == "f32":
        value = flushed(f"(float){value}", result)
    bits = encoded(limited(step, value), result.element)
    with step.block():
        step.emit(f"uint{max(result.bits, 32)}_t packed = 0;")
        for operand in step.operands[1:]:
            with step.block(""):
                step.read("a", operand, source)
                step.emit(f"packed = packed << 16 | {bits};")
        step.write_bits(step.operands[0], "packed")
    step.round_by(mode)


def _convert(step: Step) -> None:
    if len(step.types) != 2 or step.types[1].elements > 1 or step.types[0].name == "tf32":
        raise step.unknown()
    result, source = step.types
    convert = _to_float if result.kind == "f" else _to_integer if source.kind == "f" else _between_integers
    convert(step, result, source)


WRITERS: dict[str, Writer] = {"mov": _move, "cvt": _convert}
