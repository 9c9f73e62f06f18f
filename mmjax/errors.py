"""The error that the command line shows without a traceback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class UserError(ValueError):
    """A bad setting, file or argument. It is a `ValueError`, and names the cause and the remedy.

    Example:
        >>> try:
        ...     mmjax.interpolate(x0, data[:64], 0.5, path="straight")
        ... except mmjax.UserError as error:
        ...     print(error)  # doctest: +ELLIPSIS
        Unknown path 'straight'. Choose from: linear, target, ...
    """


def look_up[Entry](table: Mapping[str, Entry], name: str, what: str) -> Entry:
    """Returns `table[name]`, or raises a `UserError` that lists the valid names."""
    if name not in table:
        raise UserError(f"Unknown {what} {name!r}. Choose from: {', '.join(table)}.")
    return table[name]


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Re-raises a `UserError` or an `OSError` as a `UserError` with the prefix `failure`."""
    try:
        yield
    except (UserError, OSError) as cause:
        raise UserError(f"{failure}: {cause}") from cause
