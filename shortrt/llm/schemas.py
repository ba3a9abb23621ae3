"""Keeping generated text to a JSON Schema, through llguidance."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, require
from shortrt.llm.text import Text

# A model that may write any white space can go on doing so until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST = 2**53  # llguidance reads a number as a float64
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


def _exact(part: Any, key: str = "", is_literal: bool = False) -> Any:
    """A schema whose integers survive. A narrower range still fits the schema, and nothing else can be saved."""
    if isinstance(part, Mapping):
        return {name: _exact(x, name, is_literal or name in ("const", "enum")) for name, x in part.items()}
    if isinstance(part, list | tuple):
        return [_exact(x, key, is_literal) for x in part]
    if not isinstance(part, int) or abs(part) <= _LARGEST or not (is_literal or key in (*_BOUNDS, "multipleOf")):
        return part
    if is_literal or part * _BOUNDS.get(key, 0) <= 0:
        raise ValueError(f"{part} is beyond 2**53, where integers are not exact. A string can hold it.")
    return _LARGEST * _BOUNDS[key]


class Schemas:
    def __init__(self, text: Text, vocabulary: int) -> None:
        self._text, self._vocabulary = text, vocabulary

    @cached_property
    def _tokenizer(self) -> Any:
        library, tokenizer = require("llguidance", "llm"), self._text.require_tokenizer("A schema")
        size = max(self._vocabulary, tokenizer.get_vocab_size())
        endings = [token for token in self._text.endings.tokens if token < size]
        try:
            return library.LLTokenizer(tokenizer.to_str(), size, endings or None)
        except ValueError as error:
            raise ArgumentError(f"A schema cannot be used with this model's tokenizer: {error}.") from None

    def _as_lark(self, schema: str) -> str:
        """Where only one text can follow, llguidance insists on its usual tokens. None of those may be a marker."""
        markers = self._text.require_tokenizer("A schema").get_added_tokens_decoder().values()
        starts = {each.content.lstrip()[:1] for each in markers}
        may_spell_one = any(starts.intersection(each) for each in re.findall(r'"(?:[^"\\]|\\.)*"', schema))
        return f"%llguidance {json.dumps({'no_forcing': may_spell_one})}\nstart: %json {schema}"

    def constraint(self, schema: Any) -> "Constraint":
        if not isinstance(schema, Mapping | bool):
            raise ArgumentError(f"schema must be a JSON Schema as a dict, but got {schema!r:.60}.")
        matcher = require("llguidance", "llm").LLMatcher
        try:
            spaced = schema is not False and {"x-guidance": _SPACING} | ({} if schema is True else _exact(schema))
            grammar = matcher.grammar_from_lark(self._as_lark(json.dumps(spaced, ensure_ascii=False)))
            problem = (made := matcher(self._tokenizer, grammar, log_level=0)).get_error()
        except (TypeError, ValueError, RecursionError) as error:
            problem = str(error)
        if problem:
            raise ArgumentError(f"The schema cannot be followed: {problem.strip().splitlines()[0]}\nSimplify it.")
        return Constraint(made, self._vocabulary)


class Constraint:
    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def allowed(self) -> Array:
        """For each token, whether it may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_sound()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)

    def ends_with(self, token: int) -> bool:
        """Take the next token. Gives whether nothing can follow it."""
        self._matcher.consume_token(token)
        self._require_sound()
        return bool(self._matcher.is_stopped())

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise ArgumentError(f"The schema cannot be followed: {self._matcher.get_error().strip().splitlines()[0]}")
