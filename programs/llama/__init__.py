"""Llama-family language models as IREE programs. See docs/llm.md."""

from .checkpoint import Checkpoint
from .config import Config
from .text import Tokenizer

__all__ = ["Checkpoint", "Config", "Tokenizer"]
