"""The labels in a dataset.json, as EDM's and StyleGAN's tools write it beside numbered shards."""

import json
import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from mmjax.errors import UserError

_NAME = "dataset.json"

_log = logging.getLogger(__name__)


def label_lists(folder: Path, paths: Sequence[Path]) -> dict[Path, list[Any]]:
    """Returns the [name, label] pairs of each dataset.json above `paths`, by its subfolder."""
    lists = {}
    parents = {path.parent for path in paths}
    for inner in sorted(parents.union(*(parent.parents for parent in parents))):
        if not (file := folder / inner / _NAME).is_file():
            continue
        try:
            record = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON ({error}). Correct it.") from None
        # Other tools use the same file name for other things.
        pairs = record.get("labels", {}) if isinstance(record, dict) else {}
        if pairs is None or (isinstance(pairs, list) and all(map(_is_pair, pairs))):
            lists[inner] = pairs or []
    return lists


def listed_labels(
    lists: dict[Path, list[Any]], paths: Sequence[Path]
) -> Int[np.ndarray, " count"] | None:
    """Returns the class of each of `paths`, if the lists have classes."""
    listed = {
        _key(inner / name.replace("\\", "/")): label
        for inner, pairs in lists.items()
        for name, label in pairs
    }
    if not listed:
        return None
    if missing := [path for path in paths if _key(path) not in listed]:
        raise UserError(f"{_NAME} has no label for {missing[0]}. Add one.")
    labels = [listed[_key(path)] for path in paths]
    if not all(isinstance(label, int | str) for label in labels):
        _log.warning("The labels in %s are not classes, so no image gets a class.", _NAME)
        return None
    return np.array(labels)


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)


def _key(path: Path) -> str:
    return unicodedata.normalize("NFC", path.as_posix())
