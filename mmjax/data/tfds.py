"""Image data sets of tensorflow-datasets. Reading one that is prepared needs no TensorFlow."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from mmjax.data.dataset import Dataset, Source
from mmjax.data.decoded import decoded
from mmjax.data.images import RGB, as_rgb, drop_colour_if_grey, of_one_size
from mmjax.data.reading import Reading
from mmjax.errors import UserError
from mmjax.storage.samples import to_image

_CHUNK = 1_024


def read_tfds(name: str, reading: Reading) -> Source:
    """Reads the splits `train` and `test` (or else `validation`), preparing them if necessary."""
    builder = _prepared(name)
    sizes = {split: info.num_examples for split, info in builder.info.splits.items()}
    if "train" not in sizes:
        raise UserError(f"it has no train split, only {', '.join(sizes)}.")
    splits = ["train", *[split for split in ("test", "validation") if split in sizes][:1]]
    image, label = _keys(builder.info)
    labels = []

    def named() -> Iterator[tuple[str, RGB]]:
        for split in splits:
            records = builder.as_data_source(split)
            for start in range(0, sizes[split], _CHUNK):
                numbers = list(range(start, min(start + _CHUNK, sizes[split])))
                for number, record in zip(numbers, records.__getitems__(numbers), strict=True):
                    labels.append(record.get(label))
                    name = f"{split} image {number}"
                    yield name, as_rgb(name, to_image(record[image]), reading)

    def parts() -> Iterator[Dataset]:
        for pixels in of_one_size(named(), sum(sizes[split] for split in splits)):
            yield Dataset(pixels[None], np.array(labels[-1:]) if label else None)

    files = sorted(Path(builder.data_dir).glob("*.array_record*"))
    images, classes = decoded(files, reading, parts())
    return Source.cut(Dataset(drop_colour_if_grey(images), classes), sizes["train"])


def _prepared(name: str) -> Any:
    # A stored config may be untrusted. Namespaces and keywords would let it choose code to run.
    if not re.fullmatch(r"\w+(/[\w.+-]+)?(:[\d.*]+)?", name):
        raise UserError("give NAME, NAME/CONFIG or either with :VERSION, and no other options.")
    if not find_spec("array_record"):
        raise UserError(
            "reading it needs array_record, which is built only for Linux and Apple silicon. "
            "There, run pip install array-record. On Windows, use WSL, or give a folder of images."
        )
    import tensorflow_datasets as tfds

    # Don't query the community index or Google's bucket: data comes from its publishers.
    visibility = tfds.core.visibility
    public_only = visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC])
    with public_only, redirect_stdout(sys.stderr):
        try:
            builder = tfds.builder(name)
            _keys(builder.info)
            if not builder.is_prepared():
                # A run's processes start together. One prepares the data, and the others wait.
                with FileLock(Path(builder.data_dir_root, ".mmjax.lock")):
                    builder = tfds.builder(name)
                    config = tfds.download.DownloadConfig(try_download_gcs=False)
                    builder.download_and_prepare(download_config=config, file_format="array_record")
        except UserError:
            raise
        except tfds.core.registered.DatasetNotFoundError:
            raise UserError("tensorflow-datasets has no data set of that name.") from None
        except ImportError as error:
            raise UserError(
                f"preparing it needs {error.name or 'TensorFlow'}. Install mmjax's tfds extra, "
                "with pip install 'mmjax[tfds]'."
            ) from error
        except Exception as error:  # Each data set's own code runs here.
            raise UserError(f"preparing it gave {error!r:.300}.") from error
    if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
        raise UserError(
            f"{builder.data_dir} is in a format that only TensorFlow reads. "
            "Set TFDS_DATA_DIR to another folder, to prepare it there as array_record."
        )
    return builder


def _keys(info: Any) -> tuple[str, str | None]:
    """Returns the names of the image feature and of the label feature, if there is one."""
    from tensorflow_datasets.core.features import ClassLabel
    from tensorflow_datasets.core.features import Image as ImageFeature

    def only(features: Mapping[str, Any], kind: type, usual: str) -> str | None:
        names = [name for name, feature in features.items() if isinstance(feature, kind)]
        return usual if usual in names else names[0] if len(names) == 1 else None

    if not (image := only(info.features, ImageFeature, "image")):
        raise UserError(f"none of its features {list(info.features.keys())} is the one image.")
    return image, only(info.features, ClassLabel, "label")
