"""Pickles from other people, read without importing or running anything that they name."""

import pickle
from collections.abc import Callable
from typing import IO, Any


def unpickle(
    file: IO[bytes], find: Callable[[str], Any], persistent: Callable[[Any], Any] | None = None
) -> Any:
    """Reads one pickle, which can call only what `find` returns for a dotted name.

    `persistent` returns the object for a persistent ID: a reference to data outside the pickle.
    """

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return find(f"{module}.{name}")

        def persistent_load(self, reference: Any) -> Any:
            return (persistent or super().persistent_load)(reference)

    # Python 2 pickled bytes as text, and latin1 keeps every byte.
    return Restricted(file, encoding="latin1").load()
