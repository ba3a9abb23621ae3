"""IREE's compiler as a library, run a few phases at a time so that the IR can be read and changed in between."""

import ctypes
import os

from iree.compiler import ir
from iree.compiler.api import ctypes_dl as api

from shortrt.compiler.driver.jobs import Failed


def set_flags(flags: tuple[str, ...]) -> None:
    """Parse flags as iree-compile does. Many are global to the process, and a bad one ends it."""
    api._initializeGlobalCL("iree-compile", "--mlir-print-op-on-diagnostic=false", *flags)


class Pipeline:
    """One module on its way through the compiler."""

    def __init__(self) -> None:
        self._session = api.Session()
        self.context = self._session.context
        self._invocation = self._session.invocation()
        self._invocation.enable_console_diagnostics()
        self._reached = "start"

    def parse(self, data: bytes, name: str, *, text: bool, reached: str = "start") -> ir.Operation:
        """Read a source that has `reached` some phase. Gives the module that the later steps change in place."""
        self._reached = reached
        source = api.Source.wrap_buffer(self._session, data + b"\0" if text else data, buffer_name=_printable(name))
        if not self._invocation.parse_source(source):
            raise Failed
        return self._invocation.export_module()

    def advance(self, phase: str) -> None:
        """Run up to the end of a phase, named as for iree-compile's --compile-to."""
        for setter, name in (("From", self._reached), ("To", phase)):
            function = getattr(api._dylib, f"ireeCompilerInvocationSetCompile{setter}Phase")
            function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_char_p], None
            function(self._invocation._inv_p, name.encode())
        if not self._invocation.execute():
            raise Failed
        self._reached = phase

    def run(self, passes: str, completes: str = "") -> None:
        """Run passes, written as for iree-opt's --pass-pipeline but without the `builtin.module` around them."""
        if not self._invocation.execute_text_pass_pipeline(passes):
            raise Failed
        self._reached = completes or self._reached

    def serialize(self) -> bytes:
        """The .vmfb of a module that has reached the `vm` dialect."""
        output = api.Output.open_membuffer()
        try:
            self._invocation.output_vm_bytecode(output)
        except ValueError as error:
            raise Failed from error
        return bytes(output.map_memory())


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
