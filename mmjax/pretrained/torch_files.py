"""The tensors in a file of `torch.save`, read without PyTorch and without running code.

Such a file holds a pickle, in which each tensor is a view of a storage, and the storages' bytes.
"""

import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mmjax.data.mapped import check_expansion
from mmjax.errors import UserError
from mmjax.storage.pickles import unpickle
from mmjax.storage.tensors import Tensors

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES: dict[str, Any] = {
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": jnp.bfloat16,
    "torch.ComplexDoubleStorage": np.complex128,
    "torch.ComplexFloatStorage": np.complex64,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
    "torch.storage.UntypedStorage": np.uint8,
}


class _Storage(NamedTuple):
    key: str
    kind: str


class _View(NamedTuple):
    """A tensor. Its offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert(dict[Any, Any]):
    """Stands in for any other class or function. It keeps only a mapping's items."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert()

    __setstate__ = extend = __call__
    __hash__ = object.__hash__  # type: ignore[assignment]


def read_torch_file(path: Path) -> Tensors:
    """Returns the floating-point tensors in nested mappings, by dotted name and in float32."""
    with path.open("rb") as file:
        read = _read_zip if file.peek(4).startswith(b"PK\x03\x04") else _read_legacy
        try:
            tensors = read(file)
        except Exception as error:  # A file that isn't PyTorch's raises almost anything.
            raise UserError(
                f"{path} is damaged, or torch.save did not write it ({error!r:.100})."
            ) from error
    if not tensors:
        raise UserError(
            f"{path} holds no state dict. Save the model's state_dict(), not the model."
        )
    return tensors


def _read_zip(file: IO[bytes]) -> Tensors:
    with zipfile.ZipFile(file) as archive:
        check_expansion(Path(file.name), sum(member.file_size for member in archive.infolist()))
        (root,) = zipfile.Path(archive).iterdir()
        if (root / "byteorder").exists() and (root / "byteorder").read_bytes() != b"little":
            raise ValueError("it is big-endian")
        with (root / "data.pkl").open("rb") as pickled:
            content, _ = _unpickle(pickled)
        return _tensors(content, lambda key: (root / "data" / key).read_bytes())


def _read_legacy(file: IO[bytes]) -> Tensors:
    """Reads the format from before PyTorch 1.6: five pickles, then each storage after its size."""
    if _unpickle(file)[0] != _LEGACY_MAGIC:
        raise ValueError("it lacks PyTorch's header")
    _version, _system, (content, kinds), (keys, _) = (_unpickle(file) for _ in range(4))
    stored = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * np.dtype(_DTYPES[kinds[key]]).itemsize
        stored[key] = file.read(size)
        if len(stored[key]) != size:
            raise EOFError("it ends early")
    return _tensors(content, stored.pop)


def _unpickle(file: IO[bytes]) -> tuple[Any, dict[str, str]]:
    """Returns the next pickle's content, and the kind of each storage that it refers to."""
    kinds = {}

    def persistent(reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":
            return reference[1]
        _, kind, key, _device, _size, *view = reference
        if any(view):
            raise ValueError("it has storage views, from before PyTorch 0.4")
        kinds[key] = kind
        return _Storage(key, kind)

    return unpickle(file, _stand_in, persistent), kinds


def _stand_in(name: str) -> Any:
    # A pickle can set attributes on what it is given, so each function and class is a new one.
    match name:
        case _ if name in _DTYPES:
            return name
        case "collections.OrderedDict":
            return lambda items=(): _with_items(items)
        case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
            return lambda *arguments: _View(*arguments[:4])
        case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
            return lambda tensor, *_: tensor
        case "torch._tensor._rebuild_from_type_v2":
            return lambda rebuild, _kind, arguments, _state: rebuild(*arguments)
    return type("Inert", (_Inert,), {})


def _with_items(items: Any) -> _Inert:
    mapping = _Inert()
    mapping.update(items)
    return mapping


def _tensors(content: Any, stored: Callable[[str], bytes]) -> Tensors:
    @cache
    def values(storage: _Storage) -> np.ndarray:
        return np.frombuffer(stored(storage.key), _DTYPES[storage.kind]).astype(np.float32)

    return {name: _strided(values(view.storage), view) for name, view in _views(content, "")}


def _views(value: Any, name: str) -> Iterator[tuple[str, _View]]:
    if isinstance(value, _View) and jnp.issubdtype(_DTYPES[value.storage.kind], jnp.floating):
        yield name, value
    elif isinstance(value, dict):
        # Skip an optimiser's state, which has integer keys and is twice the weights' size.
        for key, item in dict.items(value):
            if isinstance(key, str):
                yield from _views(item, f"{name}.{key}".lstrip("."))


def _strided(values: np.ndarray, view: _View) -> np.ndarray:
    _, offset, shape, strides = view
    if 0 in shape:
        return np.zeros(shape, np.float32)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min([offset, *shape, *strides]) < 0 or last >= len(values):
        raise ValueError("a tensor lies outside its storage")
    steps = [stride * values.itemsize for stride in strides]
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, steps)
