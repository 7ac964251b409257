"""Errors that are shown to the user, and help with wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """gpudeck could not do what was asked. The message is one line, and names the cause."""


class InputError(Error, ValueError):
    """A mistake that the user can fix."""


class UnreadableRecord(ValueError):
    """A stored grant or inventory is damaged, or comes from a newer gpudeck."""


def suggestion(wrong: str, choices: Iterable[str], *, prefix: str = "") -> str:
    """The end of a message about a misspelt name: the nearest right one, or else all of them.

    A `prefix` that all names share would make each look near, so it is not compared.
    """
    by_folded = {choice.casefold().removeprefix(prefix): choice for choice in choices}
    if nearest := get_close_matches(wrong.casefold().removeprefix(prefix)[:100], by_folded, n=1):
        return f"did you mean {by_folded[nearest[0]]}?"
    return f"use one of {', '.join(by_folded.values())}"


def quoted(text: object) -> str:
    """Somebody's text, made safe and short enough for a one-line message."""
    written = str(text)
    return repr(written if len(written) <= 80 else written[:77] + "...")
