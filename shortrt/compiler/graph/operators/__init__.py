"""Operators that IREE lacks or gets wrong, each rewritten into others by one function."""
