"""What a release has offered stays. surface.txt may gain lines and keywords, and must lose none."""

import argparse
import dataclasses
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import shortrt as srt
import shortrt.onnxruntime as ort
from shortrt.arrays.summary import Summary
from shortrt.arrays.tiling import Tile, Tiles
from shortrt.cli import COMMANDS
from shortrt.compiler.verdicts import OutputCheck
from shortrt.execution.command.operations import Argument, Operation
from shortrt.execution.signature import FunctionSignature, Port
from shortrt.hal.memory import LiveAllocation, MemoryReport
from shortrt.llm.requests import Generation
from shortrt.tools.check import CheckReport
from shortrt.tools.compare import Comparison

RETURNED = [
    Argument,
    CheckReport,
    Comparison,
    FunctionSignature,
    Generation,
    LiveAllocation,
    MemoryReport,
    Operation,
    OutputCheck,
    Port,
    Summary,
    Tile,
    Tiles,
]
CONSTRUCTED = [srt.BlockedLayout, srt.DeviceArray, srt.LanguageModel, srt.Layout, srt.OffsetCalculator]
PROTOCOLS = "array await bool call contains dlpack enter getitem iter len setitem"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return str(inspect.Signature(bare)).replace("<class '", "").replace("'>", "")


def describe(name, value):
    if not inspect.isclass(value):
        yield name + parameters(value)
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + parameters(value) if value in CONSTRUCTED else name
        members = {member for base in value.__mro__ if "shortrt" in base.__module__ for member in vars(base)}
        members |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for member in sorted(members):
            attribute = getattr(value, member, None)
            if not member.startswith("_"):
                yield f"{name}.{member}{parameters(attribute) if inspect.isfunction(attribute) else ''}"
            elif member.startswith("__") and member.strip("_") in PROTOCOLS.split():
                yield f"{name}.{member}"


def surface():
    for name in srt.__all__:
        yield from describe(name, getattr(srt, name))
    for kind in RETURNED:
        yield from describe(f"<{kind.__name__}>", kind)
    yield from (f"onnxruntime.{name}" for name in ort.__all__)
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"shortrt.cli.{command}").add_arguments(parser)
        yield f"shortrt {command}"
        for action in parser._actions:
            yield from (f"shortrt {command} {flag}" for flag in action.option_strings or [action.metavar])


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_nothing_else_is_exported():
    assert sorted(dir(srt)) == sorted([*srt.__all__, "__version__"])
    assert not hasattr(srt, "Context")


def test_the_installation_without_the_compiler_takes_the_same_versions():
    root = Path(__file__).parent.parent
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    bounded = set(re.findall(r"(?m)^[\w-]+>=.*", (root / "runtime.txt").read_text()))
    needed = {each for each in project["dependencies"] if not each.startswith("iree-base-compiler")}
    assert needed <= bounded <= needed | set(project["optional-dependencies"]["llm"])
