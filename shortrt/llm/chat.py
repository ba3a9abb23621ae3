"""Chat templates, rendered as transformers renders them. A template is code that came with a download."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

import numpy as np

from shortrt.errors import ArgumentError, Error, LoadError, require

Message = Mapping[str, Any]
_SAFE_JINJA = (3, 1, 6)  # earlier sandboxes can be left through str.format or the filter `attr`
_RESERVED = {
    "messages": "Give them as the prompt.",
    "tools": "Give them as tools=.",
    "continue_final_message": "Give the prompt as text or as token ids.",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in their name for it
_TEXTS = ("role", "name", "tool_call_id", "id", "type", "tools", "refusal", *_REASONING)  # besides the content


def render(
    template: Any,
    messages: Sequence[Message],
    special_tokens: Mapping[str, str],
    tools: Any = None,
    arguments: Any = None,
) -> str:
    """`template` is the text of one, or several by name."""
    variables: dict[str, Any] = {**special_tokens, "add_generation_prompt": True, "documents": None}
    variables |= _arguments(arguments) | {"tools": _tools(tools)}
    try:
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            template = (tools is not None and template.get("tool_use")) or template.get("default")
        if not template:
            raise ArgumentError(
                "This model has no chat template.\nGive it plain text, or choose an instruction-tuned one."
            )
        if tools and "tools" not in template:
            warnings.warn("This model's chat template has no place for tools, so it does not see them.", stacklevel=2)
        compiled, given = _sandbox().from_string(template.removeprefix("\ufeff")), list(map(_message, messages))
        if not all("content" in each for each in given):
            # Some templates tell a call of a tool by its lack of content, and others cannot do without any.
            with suppress(Exception):
                return str(compiled.render(variables, messages=given))
        return str(compiled.render(variables, messages=[{"content": ""} | each for each in given]))
    except (Error, Warning):
        raise
    except Exception as error:  # its expressions raise what Python's do
        has_parts = any(isinstance(each.get("content"), list) for each in messages)
        remedy = "\nGive each message's content as one string." * has_parts
        raise LoadError(f"The model's chat template failed: {error}{remedy}") from None


def _arguments(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or ()):
        raise ArgumentError(f"template_args must be a dict from names to values, but got {given!r:.60}.")
    if taken := [key for key in _RESERVED if key in (given or ())]:
        raise ArgumentError(f"template_args cannot have {taken[0]!r}.\n{_RESERVED[taken[0]]}")
    return dict(_plain(given or {}))


def _tools(given: Any) -> list[Any] | None:
    """A function is described by its signature and its docstring, as transformers does it."""
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(each, Mapping) or callable(each) for each in given):
        raise ArgumentError(f"tools must be a list of dicts or functions, but got {given!r:.60}.")
    try:
        return [_plain(import_module("transformers.utils").get_json_schema(x) if callable(x) else x) for x in given]
    except Exception as error:  # its errors have no common base
        raise ArgumentError(f"A function in tools cannot be described: {error}.\nGive its JSON schema.") from None


def _message(given: Message) -> dict[str, Any]:
    message = {key: _plain(value) for key, value in given.items() if value is not None}
    texts = [key for key, value in message.items() if isinstance(value, str) and key not in _TEXTS]
    if texts and not message.keys() & {"content", "tool_calls"}:
        raise ArgumentError(f"A message has {texts[0]!r} but no 'content'.\nPut its text under 'content'.")
    if reasons := [message[key] for key in _REASONING if key in message]:
        return {"thinking": reasons[0]} | message | {"reasoning_content": reasons[0]}
    return message


def _plain(value: Any) -> Any:
    """JSON's types alone. A template may call any public method, and an array has one that writes files."""
    if isinstance(value, np.generic):
        value = value.item()
    elif is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))  # which sheds a subclass
    return f"<{type(value).__name__}>"


@cache
def _sandbox() -> Any:
    sandbox = require("jinja2.sandbox", "llm")
    from jinja2 import ext, nodes, utils

    # PyTorch and others bring a Jinja too, so the extra's own bound may never have been applied.
    if tuple(int(part) for part in version("jinja2").split(".")[:3] if part.isdigit()) < _SAFE_JINJA:
        raise Error(
            f"A chat template can escape the sandbox of Jinja {version('jinja2')}.\n"
            'Upgrade it with: pip install "jinja2>=3.1.6"'
        )

    class Generation(ext.Extension):
        """The block that marks an assistant's words for training. It shows its body, in a scope of its own."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    class Namespace(utils.Namespace):
        """Jinja's own answers for any attribute, so a template could forge those that Python itself looks up."""

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise sandbox.SecurityError(f"the attribute {name!r} of a namespace is unsafe")
            super().__setitem__(name, value)

    def namespace(*pairs: Any, **named: Any) -> Namespace:
        made = Namespace()
        for name, value in dict(*pairs, **named).items():
            made[name] = value
        return made

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"dict": _Dict(), "namespace": namespace, "raise_exception": _refuse, "strftime_now": _now}
    return environment


class _Dict:
    """What templates use of `dict`. The class itself would hand them its methods unbound, and its generic aliases."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)

    fromkeys: Callable[..., dict[Any, Any]] = staticmethod(dict.fromkeys)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"The model's chat template refuses the prompt: {message}")


def _now(format: str) -> str:
    return datetime.now().strftime(format)
