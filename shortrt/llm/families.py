"""Finding a model's family among the files in `models/`."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from shortrt.errors import LoadError
from shortrt.formats.entry import Entry
from shortrt.llm import models
from shortrt.llm.decoder import FAMILIES, Decoder
from shortrt.llm.gguf_keys import GgufKeys
from shortrt.llm.settings import Settings


@cache
def _import_models() -> None:
    for module in pkgutil.iter_modules(models.__path__):
        import_module(f"{models.__name__}.{module.name}")


def _by(attribute: str) -> dict[str, type[Decoder]]:
    """A family has only those names that it states itself."""
    _import_models()
    return {name: family for family in FAMILIES for name in vars(family).get(attribute, ())}


def model_types() -> list[str]:
    return sorted(_by("model_types") | _by("wrappers"))


def _unknown(name: object, origin: str, known: list[str]) -> LoadError:
    return LoadError(
        f"{origin} describes a model of the family {name!r}, which is not supported.\nChoose one of {', '.join(known)}."
    )


def describe(given: Mapping[str, Any], origin: str = "config.json") -> Decoder:
    """Whatever the program would compute differently from the model's own code is refused."""
    settings = Settings(given, origin)
    if family := _by("wrappers").get(name := str(settings.get("model_type"))):
        family.require_plain(settings)
        settings = family.text_settings(settings)
        name = str(settings.get("model_type"))
    if (family := _by("model_types").get(name)) is None:
        raise _unknown(settings.get("model_type"), origin, model_types())
    return family(settings)


def describe_gguf(metadata: Mapping[str, Any], entries: dict[str, Entry], origin: str) -> Decoder:
    """The tensors that are settings, or that only serve to draft further tokens, are taken out of `entries`."""
    name, known = str(metadata.get("general.architecture")), _by("gguf_types")
    with_experts = metadata.get(f"{name}.expert_count") and known.get(f"{name} with experts")
    if (family := with_experts or known.get(name)) is None:
        raise _unknown(metadata.get("general.architecture"), origin, sorted(known))
    keys = GgufKeys(metadata, entries, origin)
    settings = family.gguf_settings(keys)
    keys.require_all_read()
    return family(Settings(settings, origin))
