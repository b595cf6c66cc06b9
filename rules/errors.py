"""The one exception that users see."""

from collections.abc import Iterable
from difflib import get_close_matches
from heapq import nlargest
from os.path import commonprefix

_MOST_COMPARED = 500
"""difflib takes seconds over the names of a large graph."""


class PlannerError(Exception):
    """Bad input, or a request that cannot be met.

    `code` is stable, `where` names the tensor, op or field, and `message` gives the cause and the fix.
    """

    def __init__(self, code: str, message: str, where: str = "") -> None:
        super().__init__(code, message, where)
        self.code, self.message, self.where = code, message, where

    def __str__(self) -> str:
        return self.message

    def at(self, subject: str, where: str) -> "PlannerError":
        """The same error, told of the thing that the caller was working on."""
        return PlannerError(self.code, f"{subject}: {self.message}", where)

    def to_json(self) -> dict[str, dict[str, str]]:
        return {"error": {"code": self.code, "message": self.message, "where": self.where}}


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing when none is near."""

    def shared_ends(choice: str) -> int:
        return len(commonprefix([word, choice])) + len(commonprefix([word[::-1], choice[::-1]]))  # noqa: RUF071

    likely = nlargest(_MOST_COMPARED, sorted(choices), key=shared_ends)
    nearest = get_close_matches(word[:200].lower(), likely, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
