"""Options for reading a data source. Each has the name of its setting under `data`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmjax.errors import UserError, look_up


class Reading(NamedTuple):
    """Options for reading a source. An empty option is inferred, or asked for if it can't be.

    Attributes:
        image_size: Crops and resizes the images of a folder or of tfds to a square of this side.
        crop: The side of the central square that is cropped first. The default is the largest.
        max_side: Acts as `image_size` if a folder's images are larger than this or differ in size.
        images: "yes" or "no": whether an array of 3 or more axes holds images.
        pixel_range: The values of black and white, in arrays and in images of more than 8 bits.
        channels: "first", "last" or "none": the position of an array's channel axis.
        sheet: The sheet of a workbook to read, by name or by number from 1.
        id_columns: A table's columns to leave out, by name or by number from 1.
        label_column: A table's column of classes.
        category_columns: A table's columns to read as categories, even if they hold numbers.
        header: "yes" or "no": whether a first row of numbers holds the column names.
        decimal: "point" or "comma": a table's decimal mark.
        columns: The column names of another source, to select in that order. Each is "" if that
            source has no header.
        categories: That source's categories in each of those columns, which keep their indices.
        every_row: Whether a table may hold what looks like ids, totals or remarks.
    """

    image_size: int | None = None
    crop: int | None = None
    max_side: int = 0
    images: str = ""
    pixel_range: Sequence[float] = ()
    channels: str = ""
    sheet: str | int = ""
    id_columns: Sequence[str | int] = ()
    label_column: str | int = ""
    category_columns: Sequence[str | int] = ()
    header: str = ""
    decimal: str = ""
    columns: Sequence[str] = ()
    categories: Sequence[Sequence[str]] = ()
    every_row: bool = False


_CHOICES = {
    "images": ("yes", "no"),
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
    if reading.images == "no" and (reading.pixel_range or reading.channels):
        raise UserError("data.pixel_range and data.channels are for images, but data.images=no.")
    return reading._replace(
        id_columns=_as_tuple(reading.id_columns),
        category_columns=_as_tuple(reading.category_columns),
    )


def _as_tuple(columns: Sequence[str | int] | int) -> tuple[str | int, ...]:
    return (columns,) if isinstance(columns, str | int) else tuple(columns)


def columns_like(names: Sequence[str], shape: tuple[int, ...]) -> Sequence[str]:
    """Returns the `columns` option that matches a source with these column names and shape."""
    return names or [""] * (shape[0] if len(shape) == 1 else 0)


def images_like(images: bool, shape: tuple[int, ...]) -> str:
    """Returns the `images` option that matches another source, so that values can't decide it."""
    return "yes" if images else "no" if len(shape) > 1 else ""


def reading_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `Reading` options in a config's `data` section."""
    return {name: settings[name] for name in Reading._fields if name in settings}
