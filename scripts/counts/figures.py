"""A count beside its target."""

import operator
from typing import Literal, NamedTuple

_RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge}


class Figure(NamedTuple):
    name: str
    value: float
    relation: Literal["≤", "<", "≥"]
    target: float
    remark: str = ""

    @property
    def is_met(self) -> bool:
        return bool(_RELATIONS[self.relation](self.value, self.target))

    def __str__(self) -> str:
        verdict, target = "met" if self.is_met else "MISSED", f"{self.relation} {self.target:g}"
        return f"{self.name:68}{self.value:10.6g}  {target:8}{verdict:8}{self.remark}".rstrip()
