"""Nested dicts of arrays and JSON values, each as one safetensors file with named fields."""

from pathlib import Path

import equinox as eqx
from flax.traverse_util import flatten_dict, unflatten_dict

from mmjax.errors import UserError
from mmjax.fields import Params
from mmjax.storage.tensors import read_tensors, write_tensors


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
