"""The pickles that CIFAR-10 and ImageNet come in, read so that they cannot run code."""

import pickle
from typing import IO, Any

import numpy as np

from mmjax.errors import UserError


def read_batch(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a batch's rows of pixels, and its labels."""
    batch = _ArrayUnpickler(file, encoding="latin1").load()
    if not (isinstance(batch, dict) and {"data", "labels"} <= set(batch)):
        raise UserError("a batch lacks its data or its labels. Unpack the archive again.")
    return np.asarray(batch["data"]), np.asarray(batch["labels"], int)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.core.multiarray.scalar": np.uint8(0).__reduce__()[0],
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
        }
        wanted = f"{module}.{name}".replace("._core.", ".core.")
        if wanted not in allowed:
            raise UserError(f"a batch would run {wanted}, which the makers' own files never do.")
        return allowed[wanted]
