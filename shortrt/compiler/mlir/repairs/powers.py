"""IREE computes x ** y as exp(y * log(x)), which is NaN for (-2) ** 3 and 0 ** 0. Give those C's values."""

from iree.compiler import ir

from shortrt.compiler import irtools

_POWER = """%zero = arith.constant 0.0 : FLOAT
    %half = arith.constant 0.5 : FLOAT
    %one = arith.constant 1.0 : FLOAT
    %size = math.absf %x : FLOAT
    %plain = math.powf %size, %y : FLOAT
    %unit_base = arith.cmpf oeq, %size, %one : FLOAT
    %zero_exponent = arith.cmpf oeq, %y, %zero : FLOAT
    %unit = arith.ori %unit_base, %zero_exponent : i1
    %power = arith.select %unit, %one, %plain : FLOAT
    %halved = arith.mulf %y, %half : FLOAT
    %rounded = math.floor %halved : FLOAT
    %even = arith.cmpf oeq, %rounded, %halved : FLOAT
    %floor = math.floor %y : FLOAT
    %whole = arith.cmpf oeq, %floor, %y : FLOAT
    %negated = arith.negf %power : FLOAT
    %signed = arith.select %even, %power, %negated : FLOAT
    %nan = arith.divf %zero, %zero : FLOAT
    %doubled = arith.addf %size, %size : FLOAT
    %zero_or_infinite = arith.cmpf oeq, %doubled, %size : FLOAT
    %of_fraction = arith.select %zero_or_infinite, %power, %nan : FLOAT
    %of_negative = arith.select %whole, %signed, %of_fraction : FLOAT
    %sign = math.copysign %one, %x : FLOAT
    %negative = arith.cmpf olt, %sign, %zero : FLOAT
    %result = arith.select %negative, %of_negative, %power : FLOAT"""
_MULTIPLIED_OUT = (-1, 1, 2, 3)  # by IREE, which is right and much faster


def repair_powers(module: ir.Operation) -> None:
    """Rewrite each scalar `math.powf` of a module that input conversion has finished with."""
    for op in list(irtools.descendants(module)):
        if op.name == "math.powf" and isinstance(op.results[0].type, ir.FloatType):
            (x, y), kind = op.operands, str(op.results[0].type)
            source = irtools.producer(y)
            if (
                source is None
                or source.name != "arith.constant"
                or source.attributes["value"].value not in _MULTIPLIED_OUT
            ):
                op.results[0].replace_all_uses_with(irtools.splice(op, _POWER.replace("FLOAT", kind), kind, x=x, y=y))
                op.erase()
