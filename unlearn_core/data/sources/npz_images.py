"""Image arrays in a .npz file, as MedMNIST (`train_images`) and Keras (`x_train`) publish them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from unlearn_core.data.io.array_images import ArrayImages
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.tabular.part_files import SPLIT_NAMES
from unlearn_core.data.sources.tabular.source_builder import Table, build_source_from_table
from unlearn_core.data.sources.tabular.table_columns import TableColumns, concatenate_columns, find_roles
from unlearn_core.errors import InputError, format_names

_SPLIT_AFFIX = re.compile(rf"^({'|'.join(SPLIT_NAMES)})_|_({'|'.join(SPLIT_NAMES)})$")
_FALLBACK_NAMES = {"label": ("y", "labels", "target", "targets"), "id": ("ids",), "group": ("groups",)}


def read_image_arrays(
    location: DataLocation,
    options: ReadOptions,
    shapes: Mapping[str, tuple[int, ...]],
    read_array: Callable[[str], np.ndarray],
    classes: list[str] | None,
) -> DataSource:
    """Reads the arrays as one table, whose columns are their names without the split.

    Args:
        location: The file.
        options: The user's read options.
        shapes: The shape of each array, by its name in lower case.
        read_array: Reads the array with a name.
        classes: The class names that the file lists.
    """
    arrays: dict[str, dict[str, str]] = {}  # the array's name, by column and split
    for name in shapes:
        match = _SPLIT_AFFIX.search(name)
        split = SPLIT_NAMES[match[1] or match[2]] if match else ""
        if arrays.setdefault(_SPLIT_AFFIX.sub("", name, count=1), {}).setdefault(split, name) != name:
            raise InputError(f"{name} repeats another array of the {split} split", code="repeated_column")
    names = [name for name in arrays if name != "classes"]
    candidates = {role: [name for name in names if name in known] for role, known in _FALLBACK_NAMES.items()}
    candidates["image"] = [
        name for name in names if any(len(shapes[key]) > 2 for key in arrays[name].values())
    ]
    roles = find_roles(options.columns, names, "image", candidates)
    image_names = arrays[roles["image"]]
    if "" in image_names and len(image_names) > 1:
        raise InputError(
            f"it holds {roles['image']} both with and without a split in the name", code="ambiguous_split"
        )
    splits = [split for split in ("", "train", "validation", "test") if split in image_names]
    images = _stack_images({image_names[split]: read_array(image_names[split]) for split in splits})
    lengths = [shapes[image_names[split]][0] for split in splits]

    def read_column(name: str) -> Any:
        import pyarrow as pa

        parts = []
        for split, length in zip(splits, lengths, strict=True):
            array_name = arrays[name].get(split)
            parts.append(
                _to_column(array_name, read_array(array_name), length) if array_name else pa.nulls(length)
            )
        return concatenate_columns(name, parts)

    columns = TableColumns(names, roles, len(images), read_column)
    reader = ArrayImages(location.name, images, np.arange(len(images)))
    return build_source_from_table(
        location,
        options,
        Table.from_columns(reader, columns, columns.read_texts("id")),
        columns,
        np.repeat(np.array(splits, object), lengths) if any(splits) else columns.read_texts("split"),
        classes=classes,
        holds_out_validation=True,
    )


def _to_column(name: str, values: np.ndarray, row_count: int) -> Any:
    """Returns `values` [n], [n, 1] or one-hot [n, C] as a pyarrow array."""
    import pyarrow as pa

    is_matrix = values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "fiub"
    if is_matrix and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"{name} has shape {values.shape}; it must hold one value, or one one-hot row, for each of "
            f"{row_count:,} images",
            code="invalid_shape",
        )
    return pa.array(values.ravel().tolist())


def _stack_images(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the images of all `arrays` as uint8 [n, H, W, 1 or 3], with one scale for all."""
    parts = [_move_channels_last(name, values) for name, values in arrays.items()]
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError(f"the images of {format_names(list(arrays))} differ in shape", code="invalid_shape")
    images = np.concatenate(parts) if len(parts) > 1 else parts[0]
    if images.dtype == np.uint8 and images.max() > 1:
        return images
    low, high = images.min(), images.max()
    is_unit_range = low >= 0 and high <= 1
    if not (is_unit_range or (low >= 0 and 255 / 16 < high <= 255)):
        raise InputError(
            f"the values of {format_names(list(arrays))} run from {low:g} to {high:g}, and must run from 0 "
            "to 1 or from 0 to 255. Save the images as uint8, without normalisation",
            code="unknown_levels",
        )
    return np.rint(images.astype(np.float32) * (255 if is_unit_range else 1)).astype(np.uint8)


def _move_channels_last(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "fiub" and values.size:
        if values.ndim == 3:
            return values[..., None]
        if values.ndim == 4 and (values.shape[1] in (1, 3)) != (values.shape[3] in (1, 3, 4)):
            return values.transpose(0, 2, 3, 1) if values.shape[1] in (1, 3) else values[..., :3]
    raise InputError(
        f"{name} must be images of shape [N, H, W], [N, H, W, C] or [N, C, H, W] with 1 or 3 channels, not "
        f"{values.dtype} of shape {values.shape}",
        code="invalid_shape",
    )
