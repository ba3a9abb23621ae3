"""The exceptions that shortrt raises."""

import importlib
from pathlib import Path
from types import ModuleType


class Error(Exception):
    """The base of every error that is shortrt's own."""


class CompileError(Error):
    """A source could not be turned into a .vmfb."""


class LoadError(Error):
    """A program or its parameters could not be loaded."""


class ArgumentError(Error, ValueError):
    """A value does not fit where it was passed."""


class DeviceError(Error):
    """A device is missing, or work on it failed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        checkout = Path(__file__).resolve().parent.parent
        project = checkout if (checkout / "pyproject.toml").exists() else "path/to/shortrt"
        command = f'pip install "{project}[{extra}]"'
        raise Error(f"This needs the package {module!r} ({error}).\nInstall it with: {command}") from None
