"""The one exception that users see."""

from collections.abc import Iterable
from difflib import get_close_matches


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
    nearest = get_close_matches(word[:200].lower(), sorted(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
