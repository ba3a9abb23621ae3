"""Llama-family language models as IREE programs. See docs/llm.md."""

from shortrt.llm.checkpoint import Checkpoint
from shortrt.llm.config import Config
from shortrt.llm.text import Tokenizer

__all__ = ["Checkpoint", "Config", "Tokenizer"]
