"""Sums of two numbers below 100, asked in a few wordings."""

import re
from dataclasses import dataclass

WORDINGS = {
    "What is {a} + {b}?": "The sum of {a} and {b} is {total}.",
    "What is {a} plus {b}?": "The sum of {a} and {b} is {total}.",
    "Add {a} and {b}.": "Adding {a} and {b} gives {total}.",
    "Compute {a} + {b}.": "We get {a} + {b} = {total}.",
}


@dataclass(frozen=True)
class Problem:
    a: int
    b: int
    wording: str

    @property
    def question(self) -> str:
        return self.wording.format(a=self.a, b=self.b)

    @property
    def answer(self) -> str:
        return WORDINGS[self.wording].format(a=self.a, b=self.b, total=self.a + self.b)

    def is_solved_by(self, reply: str) -> bool:
        """A reply is judged by its last number alone."""
        return re.findall(r"[0-9]+", reply)[-1:] == [str(self.a + self.b)]


def problems(*, held_out: bool) -> list[Problem]:
    """One pair in 13 is held out, by a rule that spares no digit and no total."""
    return [
        Problem(a, b, wording)
        for a in range(100)
        for b in range(100)
        if ((100 * a + b) % 13 == 0) == held_out
        for wording in WORDINGS
    ]
