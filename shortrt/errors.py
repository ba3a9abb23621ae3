"""The exceptions that shortrt raises."""

import importlib
from pathlib import Path
from types import ModuleType


class Error(Exception):
    """The base of every error that is shortrt's own.

    >>> issubclass(LoadError, Error)
    True
    """


class CompileError(Error):
    """A source could not be turned into a .vmfb.

    >>> try:
    ...     loads("not MLIR")
    ... except CompileError as error:
    ...     type(error).__name__
    'CompileError'
    """


class LoadError(Error):
    """A program or its parameters could not be loaded.

    >>> try:
    ...     load("absent.vmfb")
    ... except LoadError as error:
    ...     type(error).__name__
    'LoadError'
    """


class ArgumentError(Error, ValueError):
    """A value does not fit where it was passed.

    >>> try:
    ...     asarray([300], np.int8)
    ... except ArgumentError as error:
    ...     type(error).__name__
    'ArgumentError'
    """


class DeviceError(Error):
    """A device is missing, or work on it failed.

    >>> try:
    ...     empty(2**50)
    ... except DeviceError as error:
    ...     type(error).__name__
    'DeviceError'
    """


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        checkout = Path(__file__).resolve().parent.parent
        project = checkout if (checkout / "pyproject.toml").exists() else "path/to/shortrt"
        command = f'pip install "{project}[{extra}]"'
        raise Error(f"This needs the package {module!r} ({error}).\nInstall it with: {command}") from None
