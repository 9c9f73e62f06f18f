"""The error that the command line shows without a traceback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

Entry = TypeVar("Entry")


class UserError(ValueError):
    """A problem that the user can mend. The message names the cause and the remedy."""


def look_up(table: Mapping[str, Entry], name: str, what: str) -> Entry:
    """Returns `table[name]`, or lists the names that exist."""
    if name not in table:
        raise UserError(f"Unknown {what} {name!r}. Choose from: {', '.join(table)}.")
    return table[name]


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Puts what could not be done before the cause that inner code gives."""
    try:
        yield
    except (UserError, OSError) as cause:
        raise UserError(f"{failure}: {cause}") from cause
