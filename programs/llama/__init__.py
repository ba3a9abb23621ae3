"""Llama-family language models as IREE programs. See docs/llm.md."""

from shortrt.llm.checkpoint import Checkpoint, Tokenizer
from shortrt.llm.config import Config

__all__ = ["Checkpoint", "Config", "Tokenizer"]
