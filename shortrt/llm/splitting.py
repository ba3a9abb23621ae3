"""The patterns by which byte-level tokenizers cut text into words, before they merge each word's bytes."""

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
MARKS = r"\p{M}"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _number(digits: int) -> str:
    return r"\p{N}" if digits == 1 else rf"\p{{N}}{{1,{digits}}}"


def words(digits: int, also: str = "") -> str:
    """`also` are other characters that count as letters."""
    letters = rf"\p{{L}}{also}"
    return rf"{CONTRACTION}|{_LEAD}[{letters}]+|{_number(digits)}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def cased_words(digits: int, suffix: str = "") -> str:
    letters = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{letters}|{_number(digits)}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
