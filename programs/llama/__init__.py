"""A Llama as a plain program, whose caller holds the cache. See docs/llm.md."""

from programs.llama.checkpoint import Checkpoint, Config, Tokenizer

__all__ = ["Checkpoint", "Config", "Tokenizer"]
