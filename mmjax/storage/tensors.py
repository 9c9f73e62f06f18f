"""Named arrays in safetensors files, with a versioned JSON record and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from mmjax.errors import UserError
from mmjax.fields import Params
from mmjax.storage.files import atomic_write, decode_record, encode_record
from mmjax.storage.paths import local_file

# Arrays by name, in dictionaries of any depth.
type Tensors = dict[str, Any]


def write_tensors(path: Path, tensors: Tensors, record: dict[str, Any]) -> None:
    # The checksum is in the record, since safetensors writes metadata entries in a random order.
    text = encode_record(record | {"checksum": _checksum(tensors, record)})
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(_flat(tensors), {"mmjax": text}))


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Reads what `write_tensors` wrote, and refuses it if it has changed since."""
    tensors, metadata = read_safetensors(path)
    record = decode_record(metadata.get("mmjax", ""), path)
    # Format 1 doesn't require a checksum.
    stored = record.pop("checksum", None)
    if stored is not None and stored != _checksum(tensors, record):
        raise _damaged(path, "its content doesn't match its checksum")
    return unflatten_dict(tensors, sep="/"), record


def check_replaceable(path: Path, kind: str, key: str) -> None:
    """Refuses to overwrite anything but a file of this `kind`, which has `key` in its record."""
    if path.exists() and not (path.is_file() and _is_empty_or_has(path, key)):
        raise UserError(
            f"{path} exists and is not a saved {kind}, so it is not replaced. "
            "Give another path, such as a new .safetensors file."
        )


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Reads the arrays and the metadata of any safetensors file."""
    try:
        with local_file(path) as local, safe_open(local, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        raise _damaged(path, error) from None


def digest(tensors: Tensors) -> str:
    """A checksum of names, shapes and values, whichever file they came from."""
    checksum = hashlib.sha256()
    for name, array in sorted(_flat(tensors).items()):
        checksum.update(json.dumps([name, array.shape]).encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()


def _checksum(tensors: Tensors, record: dict[str, Any]) -> str:
    types = sorted((name, array.dtype.name) for name, array in _flat(tensors).items())
    return hashlib.sha256(json.dumps([digest(tensors), types, record]).encode()).hexdigest()


def _damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is damaged ({cause}). Replace it with an intact copy. "
        "If it is in a workdir or the cache, you can also delete it and run again."
    )


def _is_empty_or_has(path: Path, key: str) -> bool:
    with local_file(path) as local:
        try:
            with safe_open(local, "numpy") as file:
                return key in decode_record((file.metadata() or {}).get("mmjax", ""), path)
        except (SafetensorError, UserError):
            return local.stat().st_size == 0


def _flat(tensors: Tensors) -> dict[str, np.ndarray]:
    # safetensors writes an array's raw memory and ignores its strides.
    return {name: np.asarray(a, order="C") for name, a in flatten_dict(tensors, sep="/").items()}


def write_params(path: Path, params: Params) -> None:
    try:
        flat = flatten_dict(params, keep_empty_nodes=True, sep="/")
        arrays = {key: value for key, value in flat.items() if eqx.is_array(value)}
        values = {key: value for key, value in flat.items() if key not in arrays}
        write_tensors(path, arrays, unflatten_dict(values, sep="/"))
    except (AssertionError, TypeError) as error:
        raise UserError(
            "Parameters must be nested dicts with text keys, whose values are arrays, numbers, "
            f"text, or lists of numbers and text ({error})."
        ) from error


def read_params(path: Path) -> Params:
    arrays, values = (flatten_dict(part, keep_empty_nodes=True) for part in read_tensors(path))
    return unflatten_dict(values | arrays)
