"""What a run will do, with everything checked that can be before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shortrt.arrays.values import convert
from shortrt.dtypes import Array, describe, spell
from shortrt.errors import ArgumentError
from shortrt.execution.signature import Signature, Value
from shortrt.tools.batch.hashing import Tracked
from shortrt.tools.batch.inputs import Given, match
from shortrt.tools.batch.rows import Column


@dataclass(frozen=True)
class Plan:
    """A function's arguments, cut into batches. A 0-d array is a number that every batch gets."""

    signature: Signature
    arguments: Sequence[Column | Array]
    rows: int
    batch_size: int
    padded: bool  # a short last batch is filled up to `batch_size`

    @property
    def batches(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def columns(self) -> list[Column]:
        return [argument for argument in self.arguments if isinstance(argument, Column)]

    @property
    def files(self) -> list[Tracked]:
        return list(dict.fromkeys(shard.file for column in self.columns for shard in column.shards if shard.file))

    @property
    def result_names(self) -> list[str]:
        return [value.name or f"output{at}" for at, value in enumerate(self.signature.outputs)]

    def rows_of(self, batch: int) -> range:
        return range(batch * self.batch_size, min((batch + 1) * self.batch_size, self.rows))

    def shape_of(self, argument: Column | Array) -> tuple[int, ...]:
        """An argument's shape in a full batch."""
        return (self.batch_size, *argument.row_shape) if isinstance(argument, Column) else ()

    def record(self) -> dict[str, Any]:
        inputs = [
            argument.record()
            if isinstance(argument, Column)
            else {"name": value.name or f"input{at}", "dtype": argument.dtype.name, "value": repr(argument.item())}
            for at, (value, argument) in enumerate(zip(self.signature.inputs, self.arguments, strict=True))
        ]
        return {"inputs": inputs, "rows": self.rows, "batch_size": self.batch_size}


def make_plan(signature: Signature, given: Sequence[Given], batch_size: int | None) -> Plan:
    arguments: list[Column | Array] = []
    columns: list[tuple[Column, Value]] = []
    for at, (value, argument) in enumerate(zip(signature.inputs, match(given, signature), strict=True)):
        what = f"{signature.name}(): input {value.name or f'input{at}'!r}"
        if isinstance(argument, Column):
            _check_rows(what, value, argument)
            columns.append((argument, value))
            arguments.append(argument)
        elif value.shape or value.kind not in ("scalar", "tensor", "any"):
            raise ArgumentError(f"{what} must be {value.type}, but got one number.\nGive a file of rows.")
        else:
            arguments.append(np.asarray(argument) if value.dtype is None else convert(argument, value.dtype, what))
    if not columns:
        raise ArgumentError(f"{signature} has no input with rows.\nCall it once, with `shortrt run` or load().")
    rows = columns[0][0].rows
    if any(column.rows != rows for column, _ in columns):
        counts = ", ".join(f"{column.name!r} has {column.rows:,}" for column, _ in columns)
        raise ArgumentError(f"The inputs disagree on the number of rows: {counts}.\nGive each the same rows.")
    if not rows:
        raise ArgumentError("The inputs have no rows, so there is nothing to run.")

    fixed = {value.shape[0] for _, value in columns if value.shape and value.shape[0] is not None}
    if len(fixed) > 1 or 0 in fixed:
        raise ArgumentError(f"The inputs of {signature} share no batch axis.\nThe first axis of each must count rows.")
    if fixed and batch_size not in (None, *fixed):
        (size,) = fixed
        raise ArgumentError(
            f"{signature.name}() takes batches of {size:,} rows, but the batch size is {batch_size:,}.\n"
            f"Give {size}, or leave it out."
        )
    batch_size = batch_size or next(iter(fixed), None)
    if batch_size is None:
        raise ArgumentError(
            f"{signature.name}() does not fix the number of rows in a batch.\n"
            "Give one, as in --batch-size 32 or batch_size=32."
        )
    # A full batch also suits a program that does not say what it takes.
    padded = bool(fixed) or any(value.shape is None for _, value in columns)
    plan = Plan(signature, arguments, rows, batch_size if padded else min(batch_size, rows), padded)
    _check_axes(plan)
    return plan


def _check_rows(what: str, value: Value, column: Column) -> None:
    found = f"{column.shards[0]} is {describe(column.dtype, column.shards[0].data.shape)}"
    if value.kind not in ("tensor", "any") or value.shape == ():
        fix = "Give one number, which every batch gets" if value.dtype is not None else "Declare it as a tensor"
        raise ArgumentError(f"{what} is {value.type}, which has no rows, but {found}.\n{fix}.")
    wanted = describe(value.dtype, value.shape or ())
    if value.shape is not None:
        sizes = value.shape[1:]
        if len(sizes) != len(column.row_shape) or any(
            size not in (None, n) for size, n in zip(sizes, column.row_shape, strict=True)
        ):
            raise ArgumentError(f"{what} must be {wanted}, but {found}.\nOnly the first axis may differ.")
    if value.dtype is not None and column.dtype != value.dtype:
        raise ArgumentError(f"{what} must be {wanted}, but {found}.\nConvert it with .astype({spell(value.dtype)}).")


def _check_axes(plan: Plan) -> None:
    """Dynamic axes that the program needs to be equal."""
    for group in plan.signature.equal_axes:
        sizes = {(at, axis): plan.shape_of(plan.arguments[at])[axis] for at, axis in group}
        if len(set(sizes.values())) > 1:
            inputs = plan.signature.inputs
            found = ", ".join(f"axis {axis} of {inputs[at].name or at!r} is {n}" for (at, axis), n in sizes.items())
            raise ArgumentError(f"{plan.signature.name}() needs axes to agree, but {found}.\nPad them to one size.")


def check_results(plan: Plan) -> None:
    """Refuse a function whose signature already shows that a result has no row for each row of input."""
    signature = plan.signature
    if not signature.outputs:
        raise ArgumentError(f"{signature} returns nothing, so there is nothing to write.")
    for name, value in zip(plan.result_names, signature.outputs, strict=True):
        sizes = (None, plan.batch_size) if plan.padded or plan.rows % plan.batch_size == 0 else (None,)
        if value.kind not in ("tensor", "any") or (value.shape is not None and (*value.shape, -1)[0] not in sizes):
            raise no_rows(signature, name, value.type)


def no_rows(signature: Signature, name: str, found: str) -> ArgumentError:
    return ArgumentError(
        f"{signature.name}(): result {name!r} is {found}, and so has no row for each row of the batch.\n"
        "The first axis of every result must be the batch."
    )
