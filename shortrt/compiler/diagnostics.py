"""Cutting the compiler's messages down to the located errors."""


def condense(messages: str) -> str:
    return "\n".join(line[:300] for line in messages.splitlines()[:20])
