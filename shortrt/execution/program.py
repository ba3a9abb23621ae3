"""Program: linked modules on a device, with their state."""

from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from shortrt.errors import ArgumentError, LoadError
from shortrt.execution.caller import Caller
from shortrt.execution.code import Code
from shortrt.execution.function import Function, caller_of
from shortrt.execution.seeding import fresh_seed
from shortrt.execution.signature import parse_signature
from shortrt.execution.whole_words import caller_class
from shortrt.hal.device import Device
from shortrt.hal.modules import Context, Module, OnTrace


class UnknownFunction(ArgumentError, AttributeError, KeyError):
    """Both `program.f` and `program["f"]` raise this, so `hasattr` works too."""

    __str__ = ArgumentError.__str__  # KeyError's would quote the message


class Program:
    """A loaded program. Get one from `load()` or `loads()`.

    Its functions are `program.f` and `program["f"]`, and `program(...)` calls the only one.
    Any number of threads may share it. A pickled copy starts with fresh state, like `instance()`.

    >>> sorted(load("programs/counter.mlir").functions)
    ['reset', 'step']
    """

    def __init__(self, code: Code, on_trace: OnTrace | None = None) -> None:
        self._code: Code | None = code
        self._device = code.device
        self._source = code.modules[-1].info.source
        self._functions: dict[str, Function] = {}
        context = Context(code.backend, code.modules, code.weights, on_trace)
        for module in code.modules:
            seeder = _seeded(context, module, code)
            for name, export in module.exports().items():
                signature = parse_signature(export)
                # As in iree-run-module, the last module is the program. A library's functions go by their full names.
                name = name if module is code.modules[-1] else f"{module.info.name}.{name}"
                entry = module.entry(name, export, signature.stateful, signature.faults)
                caller = caller_class(context, signature)(context, entry, signature._replace(name=name), code)
                self._functions[name] = Function(caller, function_of, None if code.repeatable else seeder)
        self._main = [f for name, f in self._functions.items() if name in code.modules[-1].exports()]
        self._only = (
            self._main[0]
            if len(self._main) == 1
            else partial(_refuse_call, self._source, len(self._main), list(self._functions))
        )
        # In the instance's own dict, `program.f` costs no call to `__getattr__`.
        vars(self).update({n: f for n, f in self._functions.items() if not hasattr(Program, n) and n[:1] != "_"})

    @property
    def functions(self) -> Mapping[str, Function]:
        """The functions by name."""
        return MappingProxyType(self._functions)

    @property
    def device(self) -> Device:
        """The device that it runs on."""
        return self._device

    def __getitem__(self, name: str) -> Function:
        if name in self._functions:
            return self._functions[name]
        # A library's function needs no prefix where that is unambiguous, and the program's own may have one.
        if len(found := [f for full, f in self._functions.items() if full.partition(".")[2] == name]) == 1:
            return found[0]
        if self._code and (own := str(name).removeprefix(f"{self._code.modules[-1].info.name}.")) in self._functions:
            return self._functions[own]
        raise UnknownFunction(
            f"{self._source} has no function {name!r}.\nIt has: {', '.join(self._functions) or 'none'}."
        )

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._functions

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **named: Any) -> Any: ...

    else:
        # A method in between would take a twentieth of a small call.
        __call__ = property(attrgetter("_only.__call__"), doc="Call its only function.")

    def _open_code(self) -> Code:
        if self._code is None:
            raise LoadError(f"{self._source} was closed.\nLoad it again.")
        return self._code

    def instance(self) -> "Program":
        """The same code and weights with fresh state. Instances run in parallel."""
        return Program(self._open_code())

    def close(self) -> None:
        """Let go of the program's code, weights and state. Results stay valid, and queued calls finish first."""
        contexts = {caller_of(function).context for function in self._functions.values()}
        for function in self._functions.values():
            function._close()
        self._code = None
        for context in filter(None, contexts):
            for dependent in list(context.dependents):
                dependent._close()
            context.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._open_code(),)

    def __repr__(self) -> str:
        lines = [f"<Program {self._source} on {self._device}{' (closed)' * (self._code is None)}"]
        return "\n  ".join(lines + [str(function.signature) for function in self._functions.values()]) + ">"


def _refuse_call(source: str, count: int, names: list[str], /, *_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(f"{source} has {count} functions: {', '.join(names)}.\nCall one by name, as program.name(...).")


def _seeded(context: Context, module: Module, code: Code) -> Caller | None:
    """Give a module that draws random numbers its first seed. Returns what gives it another."""
    if (export := module.info.set_seed) is None:
        return None
    seeder = Caller(context, module.entry(export.name, export), parse_signature(export), code)
    seeder.call(0 if code.repeatable else fresh_seed())
    return seeder


def main_functions(program: Program) -> list[Function]:
    """Those of the last module, which is the program itself."""
    return program._main


def function_of(code: Code, name: str) -> Function:
    return Program(code)[name]
