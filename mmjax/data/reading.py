"""The choices that a file leaves open. Each has the name of its setting under `data`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmjax.errors import UserError, look_up


class Reading(NamedTuple):
    """What is empty is worked out from the file, or asked for if it can't be.

    Attributes:
        image_size: Crops and resizes the images of a folder or of tfds to a square of this side.
        crop: The side of the central square that is taken first, if not the largest.
        max_side: The `image_size` of a folder whose pictures are larger than this, or differ.
        pixel_range: The values of black and of white, in arrays and in deep pictures.
        channels: "first", "last" or "none": where an array has them.
        sheet: The one to read of a workbook's sheets, by name or by number from 1.
        id_columns: A table's columns to leave out, by name or by number from 1.
        label_column: Its column of classes.
        header: "yes" or "no": whether a first row of numbers is the columns' names.
        decimal: "point" or "comma": its decimal mark.
        columns: Those of another source, to take in that order. They are "" if it has no names.
    """

    image_size: int | None = None
    crop: int | None = None
    max_side: int = 0
    pixel_range: Sequence[float] = ()
    channels: str = ""
    sheet: str | int = ""
    id_columns: Sequence[str | int] = ()
    label_column: str | int = ""
    header: str = ""
    decimal: str = ""
    columns: Sequence[str] = ()


_CHOICES = {
    "channels": ("first", "last", "none"),
    "header": ("yes", "no"),
    "decimal": ("point", "comma"),
}


def checked_reading(**options: Any) -> Reading:
    for name in options:
        look_up(dict.fromkeys(Reading._fields), name, "option")
    reading = Reading(**options)
    for name, choices in _CHOICES.items():
        if (value := getattr(reading, name)) not in ("", *choices):
            raise UserError(f"data.{name} must be one of {', '.join(choices)}, not {value!r}.")
    if (ends := reading.pixel_range) and (len(ends) != 2 or ends[0] == ends[1]):
        raise UserError(f"data.pixel_range must be the values of black and white, not {ends}.")
    ids = reading.id_columns
    return reading._replace(id_columns=(ids,) if isinstance(ids, str | int) else tuple(ids))


def columns_like(names: Sequence[str], shape: tuple[int, ...]) -> Sequence[str]:
    """Returns the `columns` that read a second source as one of these names and this shape."""
    return names or [""] * (shape[0] if len(shape) == 1 else 0)


def reading_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Picks them out of a config's `data` section."""
    return {name: settings[name] for name in Reading._fields if name in settings}
