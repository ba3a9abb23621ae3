"""Keeping generated text to a JSON Schema, through llguidance."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError, Error, require
from shortrt.llm.text import Text

# A model that may write any white space can go on doing so until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Schemas:
    def __init__(self, text: Text, vocabulary: int) -> None:
        self._text, self._vocabulary = text, vocabulary

    @cached_property
    def _tokenizer(self) -> Any:
        library, tokenizer = require("llguidance", "llm"), self._text.vocabulary.tokenizer
        size = max(self._vocabulary, tokenizer.get_vocab_size())
        endings = [token for token in self._text.endings.tokens if token < size]
        try:
            return library.LLTokenizer(tokenizer.to_str(), size, endings or None)
        except ValueError as error:
            raise ArgumentError(f"A schema cannot be used with this model's tokenizer: {error}.") from None

    def constraint(self, schema: Any) -> "Constraint":
        if not isinstance(schema, Mapping | bool):
            raise ArgumentError(f"schema must be a JSON Schema as a dict, but got {schema!r:.60}.")
        matcher = require("llguidance", "llm").LLMatcher
        try:
            grammar = matcher.grammar_from_json_schema(json.dumps({} if schema is True else schema), _SPACING)
            problem = (made := matcher(self._tokenizer, grammar, log_level=0)).get_error()
        except (TypeError, ValueError) as error:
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
            raise Error(f"The schema cannot be followed: {self._matcher.get_error().strip().splitlines()[0]}")
