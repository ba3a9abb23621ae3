"""Reading the text of a module, as LLVM writes it."""

import math
import re
from collections import ChainMap

from standins.ptx.syntax import (
    SPECIAL_SLOTS,
    TYPES,
    Address,
    Function,
    Instruction,
    Label,
    Operand,
    Refusal,
    Register,
    Variable,
)

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<ignored> \.(?:version|target|address_size|file|loc)\b[^\n]* | \.pragma\b[^;]*; | ; )
      | (?P<header> (?:\.(?:visible|weak|extern)\s+)* \.(?:entry|func)\b [^{;]* [{;] )
      | (?P<brace> [{}] )
      | (?P<label> [\w$]+ ) \s* :(?!:)
      | (?P<declaration> \.[^;]* ) ;
      | (?P<instruction> [^;]+ ) ;
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")
_NUMBERED = re.compile(r"(.*?)\d+")


class _Parser:
    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.line = 1
        # A range of registers, such as %r<9>, is there as "%r<".
        self._names: ChainMap[str, Register | Variable] = ChainMap({x: Register(x, 32) for x in SPECIAL_SLOTS})
        self._declarations = 0

    def read(self, kind: str, text: str) -> None:
        if kind == "instruction":
            self.functions[-1].body.append(self._instruction(text))
        elif kind == "label":
            self.functions[-1].body.append(Label(text))
        elif kind == "declaration":
            self._declare(text)
        elif kind == "header" and text.endswith("{"):
            self._names = self._names.new_child()
            self.functions.append(self._function(text))
        elif kind == "brace":
            self._names = self._names.new_child() if text == "{" else self._names.parents

    def _function(self, text: str) -> Function:
        if not (header := _HEADER.search(text)):
            raise Refusal("the header of a function is unreadable")
        kind, results, name, parameters, directives = header.groups("")
        is_kernel = kind == "entry"
        returned, passed = (
            [self._variable(each, is_kernel) for each in declared.split(",") if each.strip()]
            for declared in (results, parameters)
        )
        limit = re.search(r"\.(?:maxntid|reqntid)([\d\s,]+)", directives)
        most_threads = math.prod(map(int, limit[1].split(","))) if limit else 0
        return Function(name, is_kernel, returned, passed, most_threads, [])

    def _unique(self, name: str) -> str:
        self._declarations += 1
        return f"{self._declarations}:{name}"

    def _declare(self, text: str) -> None:
        if not (registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", text)):
            self._variable(text)
            return
        if registers[1] not in TYPES:
            raise Refusal(f"the type .{registers[1]} is unknown")
        for name in re.findall(r"([%\w$]+<?)(?:\d+>)?", registers[2]):
            self._names[name] = Register(self._unique(name), TYPES[registers[1]].bits)

    def _variable(self, text: str, of_kernel: bool = False) -> Variable:
        declared, _, values = text.partition("=")
        words = re.findall(r"\.(\w+)", declared)
        space = next((word for word in words if word in ("param", "shared", "local", "global", "const")), None)
        element = next((TYPES[word] for word in words if word in TYPES), None)
        named = re.search(r"([\w$]+)\s*((?:\[\d*\])*)\s*$", declared)
        if not (space and element and named) or (values and element.kind == "f"):
            raise Refusal(f"the declaration {' '.join(declared.split())} is unknown")
        width = element.bits // 8
        size = width * math.prod(int(count or 0) for count in re.findall(r"\[(\d*)\]", named[2]))
        alignment = re.search(r"\.align\s+(\d+)", declared)
        numbers = (int(number, 0) % (1 << element.bits) for number in re.findall(r"-?\w+", values))
        data = b"".join(number.to_bytes(width, "little") for number in numbers)
        space = {"param": "param" if of_kernel else "local", "const": "global"}.get(space, space)
        variable = Variable(self._unique(named[1]), space, size, int(alignment[1]) if alignment else width, data)
        self._names[named[1]] = variable
        return variable

    def _instruction(self, text: str) -> Instruction:
        if not (parts := _INSTRUCTION.fullmatch(text)):
            raise Refusal(f"{text} is no instruction")
        guard = self._named(parts[1]) if parts[1] else None
        if not isinstance(guard, Register | None):
            raise Refusal(f"the guard {parts[1]} is no register")
        return Instruction(parts[2], self._operands(parts[3]), guard, self.line)

    def _operands(self, text: str) -> list[Operand]:
        return [self._operand(each) for each in _OPERAND.findall(text)]

    def _operand(self, text: str) -> Operand:
        if text[0] in "{(":
            return self._operands(text[1:-1])
        if text[0] == "[":
            base, _, offset = text[1:-1].partition("+")
            return Address(self._named(base.strip()), int(offset or "0", 0))
        return self._operands(text.replace("|", ",")) if "|" in text else self._named(text)

    def _named(self, text: str) -> Register | Variable | str:
        name = text.removeprefix("!")
        found = self._names.get(name)
        if found is None and (numbered := _NUMBERED.fullmatch(name)):
            registers = self._names.get(f"{numbered[1]}<")
            if isinstance(registers, Register):
                found = self._names[name] = Register(registers.name + name, registers.bits)
        if found is None and name.startswith("%"):
            raise Refusal(f"the register {name} is unknown")
        if isinstance(found, Register) and name != text:
            return found._replace(is_negated=True)
        return found or text


def parse(text: str) -> list[Function]:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text).rstrip()
    parser, position, counted = _Parser(), 0, 0
    try:
        while position < len(text):
            statement = _STATEMENT.match(text, position)
            if not statement or not (kind := statement.lastgroup):
                raise Refusal("what follows is no statement")
            parser.line += text.count("\n", counted, statement.start(kind))
            position, counted = statement.end(), statement.start(kind)
            parser.read(kind, statement[kind])
    except Refusal as refusal:
        raise Refusal(f"line {parser.line}: {refusal}") from None
    return parser.functions
