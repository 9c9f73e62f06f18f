"""Named arrays in safetensors files, with a versioned record that says what they are."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from mmjax.errors import UserError
from mmjax.storage.files import atomic_write, decode_record, encode_record
from mmjax.storage.paths import local_file

# Arrays by name, in dictionaries of any depth.
Tensors: TypeAlias = dict[str, Any]


def write_tensors(path: Path, tensors: Tensors, record: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(_flat(tensors), {"mmjax": encode_record(record)}))


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Reads what `write_tensors` wrote."""
    tensors, metadata = read_safetensors(path)
    return unflatten_dict(tensors, sep="/"), decode_record(metadata.get("mmjax", ""), path)


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Reads anyone's safetensors file."""
    try:
        with local_file(path) as local, safe_open(local, "numpy") as file:
            return {
                name: file.get_tensor(name) for name in file.offset_keys()
            }, file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Delete or replace it.") from None


def digest(tensors: Tensors) -> str:
    """A checksum of names, shapes and values, whichever file they came from."""
    checksum = hashlib.sha256()
    for name, array in sorted(_flat(tensors).items()):
        checksum.update(json.dumps([name, array.shape]).encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()


def _flat(tensors: Tensors) -> dict[str, np.ndarray]:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return {name: np.asarray(a, order="C") for name, a in flatten_dict(tensors, sep="/").items()}
