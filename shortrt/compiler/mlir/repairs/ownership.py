"""Changes to a function in the `stream` dialect that make a call behave as a call should.

As IREE leaves it, a function's fences cover only the work between its tensor arguments and its tensor results: an
update of a global may start before the call's wait fence and still be running after its end. A result may also be an
argument, another result, a constant or the program's state, depending on the driver. A function with none of these
faults is left exactly as it is.
"""

from collections.abc import Iterable

from iree.compiler import ir

from shortrt.compiler import irtools
from shortrt.compiler.mlir.effects import Effects, Memory

_TIMEPOINT = "!stream.timepoint"
_RESOURCE = "!stream.resource<external>"
_SUBMIT = "stream.cmd.execute"
_WORK = (_SUBMIT, "stream.cmd.parameter.", "stream.file.", "stream.timepoint.import", "util.call", "scf.")


def free_only_own_memory(effects: Iterable[Effects]) -> None:
    """Where branches meet, IREE may free a value that is an argument or the state. Leave those to reference counts."""
    wrong = [
        op for each in effects for op in each.frees if {m.kind for m in each.memories(op.operands[0])} != {"fresh"}
    ]
    for op in dict.fromkeys(wrong):
        op.results[0].replace_all_uses_with(_join(op, irtools.of_type(op.operands, _TIMEPOINT)))
        op.erase()


def start_after_wait_fence(function: ir.Operation, effects: Effects, untracked: set[Memory]) -> None:
    """Hold back whatever writes the state or an argument, or touches `untracked` ones, until the wait fence."""
    wait = irtools.arguments(function)[-2]
    sensitive = dict.fromkeys(
        access.op
        for access in effects.accesses
        if access.memories & untracked
        or (access.writes and access.op.name == _SUBMIT and any(m.kind != "fresh" for m in access.memories))
    )
    if not sensitive:
        return
    own = set(irtools.descendants(function))
    first = next(irtools.children(function))
    if any(op.name != _SUBMIT or op not in own for op in sensitive):
        _wait_on_host(first, _import(first, wait))
        return
    ordered = {op.results[0] for op in irtools.users(wait) if op.name == "stream.timepoint.import"}
    turn = None
    for op in list(irtools.descendants(function)):
        if op.name.startswith("stream.") and ordered.intersection(op.operands):
            ordered.update(irtools.of_type(op.results, _TIMEPOINT))
        elif op in sensitive:
            turn = turn or _import(first, wait)
            ordered.add(_delay(op, turn))


def finish_call(function: ir.Operation, effects: Effects, fenced: bool, copies: dict[int, str]) -> None:
    """End a call only when all its work has, and return a copy of each result in `copies` (position: type)."""
    wait, signal = irtools.arguments(function)[-2:] if fenced else (None, None)
    for end in irtools.returns(function):
        # Whatever is in the entry block or in the last one has certainly been issued.
        entry = function.regions[0].blocks[0]
        issued = [op.operation for block in dict.fromkeys([entry, end.block]) for op in block.operations]
        signals = [op for op in issued if fenced and signal in list(op.operands)]
        movable = [op.name for op in signals] in (["stream.timepoint.chain_external"], ["hal.fence.signal"]) and (
            signals[0].block == end.block
        )
        signalled = irtools.of_type(signals[0].operands, _TIMEPOINT) if movable else []
        awaited = [op.operands[len(op.operands) - 1] for op in issued if op.name == "stream.timepoint.await"]
        covered = _implied_by([*signalled, *awaited])
        loose = [t for op in issued if op.name.startswith(_WORK) for t in irtools.of_type(op.results, _TIMEPOINT)]
        loose = [timepoint for timepoint in loose if timepoint not in covered]
        loose += _state_updates(end, effects, covered | set(loose))
        if movable and not any(op.name == "stream.timepoint.import" for op in irtools.users(wait)):
            loose.append(_import(end, wait))
        if not (loose or copies):
            continue
        if fenced and not movable:  # Written by hand, and signalled in a way of its own.
            loose.append(_import(end, signal))
        done = _join(end, [*signalled, *loose])
        done = _join(end, [done, *(_return_copy(end, index, kind, done) for index, kind in copies.items())])
        if movable:
            signals[0].erase()
            irtools.splice(end, "stream.timepoint.chain_external %done => (%to : !hal.fence)", done=done, to=signal)
        else:
            _wait_on_host(end, done)


def _implied_by(timepoints: list[ir.Value]) -> set[ir.Value]:
    """The timepoints that have passed once these have."""
    passed, todo = set(), list(timepoints)
    while todo:
        if (timepoint := todo.pop()) not in passed:
            passed.add(timepoint)
            op = irtools.producer(timepoint)
            if op is not None and op.name.startswith("stream."):
                todo += irtools.of_type(op.operands, _TIMEPOINT)
    return passed


def _state_updates(end: ir.Operation, effects: Effects, known: set[ir.Value]) -> list[ir.Value]:
    """When the updates made in loops, branches and callees end: IREE keeps a timepoint beside each mutable global."""
    names = dict.fromkeys(
        store.attributes["global"]
        for store in effects.stores
        if "global" in store.attributes and str(store.operands[0].type) == _TIMEPOINT and store.operands[0] not in known
    )
    kind, here = ir.Type.parse(_TIMEPOINT), ir.InsertionPoint(end)
    return [ir.Operation.create("util.global.load", [kind], [], {"global": name}, ip=here).result for name in names]


def _return_copy(end: ir.Operation, index: int, kind: str, ready: ir.Value) -> ir.Value:
    """Return a fresh copy in place of one result. Gives the timepoint at which it is filled."""
    export = irtools.producer(end.operands[index])
    if export is None or export.name != "stream.tensor.export":
        export = _reexport(end, end.operands[index], kind)
    source, size = export.operands[0], export.operands[len(export.operands) - 1]
    target = irtools.splice(
        end,
        f"""%zero = arith.constant 0 : index
            %result, %allocated = stream.resource.alloca uninitialized await(%ready)
                => {_RESOURCE}{{%size}} => {_TIMEPOINT}
            %filled = stream.cmd.execute await(%allocated)
                => with(%source as %from: {source.type}{{%size}}, %result as %to: {_RESOURCE}{{%size}}) {{
              stream.cmd.copy %from[%zero], %to[%zero], %size : {source.type}{{%size}} -> {_RESOURCE}{{%size}}
            }} => {_TIMEPOINT}""",
        _RESOURCE,
        source=source,
        size=size,
        ready=ready,
    )
    [copying] = irtools.users(target)
    copy = export.clone(ir.InsertionPoint(end)).operation
    copy.operands[0] = target
    end.operands[index] = copy.results[0]
    return copying.results[0]


def _reexport(end: ir.Operation, view: ir.Value, kind: str) -> ir.Operation:
    """Spell out a buffer view, such as an argument that is returned untouched, as the export of a resource."""
    tensor = ir.Type.parse(kind)
    axes = [axis for axis in range(tensor.rank) if tensor.is_dynamic_dim(axis)]
    lines = [f"%d{axis} = hal.buffer_view.dim<%view : !hal.buffer_view>[{axis}] : index" for axis in axes]
    sized = f"{kind}{{{', '.join(f'%d{axis}' for axis in axes)}}}" if axes else kind
    held = f"{sized} in {_RESOURCE}{{%size}}"
    lines += [
        "%buffer = hal.buffer_view.buffer<%view : !hal.buffer_view> : !hal.buffer",
        "%size = hal.buffer.length<%buffer : !hal.buffer> : index",
        f"%resource = stream.tensor.import %buffer : !hal.buffer -> {held}",
        f"%result = stream.tensor.export %resource : {held} -> !hal.buffer_view",
    ]
    return irtools.splice(end, "\n".join(lines), "!hal.buffer_view", view=view).owner.operation


def _delay(submission: ir.Operation, until: ir.Value) -> ir.Value:
    """Make a submission wait for one more timepoint. Gives its own."""
    operands = list(submission.operands)
    resources, sizes, waits = submission.attributes["operandSegmentSizes"]
    # The number of an operation's operands is fixed, so this is a new one with the old one's body.
    attributes = {name: submission.attributes[name] for name in submission.attributes}
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([resources, sizes, 1])
    kept = len(operands) - waits
    operands[kept:] = [_join(submission, [until, *operands[kept:]])]
    here = ir.InsertionPoint(submission)
    new = ir.Operation.create(_SUBMIT, [until.type], operands, attributes, regions=1, loc=submission.location, ip=here)
    submission.regions[0].blocks[0].append_to(new.regions[0])
    submission.results[0].replace_all_uses_with(new.results[0])
    submission.erase()
    return new.results[0]


def _import(before: ir.Operation, fence: ir.Value) -> ir.Value:
    text = f"%result = stream.timepoint.import %fence : (!hal.fence) => {_TIMEPOINT}"
    return irtools.splice(before, text, _TIMEPOINT, fence=fence)


def _join(before: ir.Operation, timepoints: list[ir.Value]) -> ir.Value:
    if len(timepoints) == 1:
        return timepoints[0]
    name = "stream.timepoint.join" if timepoints else "stream.timepoint.immediate"
    return ir.Operation.create(name, [ir.Type.parse(_TIMEPOINT)], timepoints, ip=ir.InsertionPoint(before)).result


def _wait_on_host(before: ir.Operation, timepoint: ir.Value) -> None:
    text = """%fence = stream.timepoint.export %until => (!hal.fence)
              %forever = arith.constant -1 : i32
              %status = hal.fence.await until([%fence]) timeout_millis(%forever) flags("None") : i32
              util.status.check_ok %status, "waiting for the work of a call failed"
           """
    irtools.splice(before, text, until=timepoint)
