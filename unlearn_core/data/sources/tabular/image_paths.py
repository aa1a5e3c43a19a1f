"""A table whose rows name image files by their paths."""

import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from unlearn_core.data.class_names import normalise_accents
from unlearn_core.data.io.filesystem import FileSystem, ImageFiles, is_image_name
from unlearn_core.data.sources.base import DataLocation, ReadOptions
from unlearn_core.data.sources.tabular.part_files import parse_splits
from unlearn_core.data.sources.tabular.source_builder import Table
from unlearn_core.data.sources.tabular.table_columns import TableColumns
from unlearn_core.errors import InputError, format_names


def build_path_table(
    location: DataLocation,
    options: ReadOptions,
    columns: TableColumns,
    paths: Any,
    ignored: Collection[str] = (),
    origins: Sequence[str] | None = None,
) -> Table:
    """Resolves the image paths. With no column of ids, the paths are the ids.

    Args:
        location: The table. A relative path starts at the directory that holds it or its parts.
        options: The user's read options.
        columns: The table's columns.
        paths: The column of paths, as a chunked array of pyarrow.
        ignored: Columns to omit from `other_columns`.
        origins: For labels files, each row's file, in whose own directory a relative path starts.
    """
    column, raw_paths = columns.roles["image"], paths.to_pylist()
    if not raw_paths:
        raise InputError("it has no rows", code="no_rows")
    if empty_rows := [row for row, path in enumerate(raw_paths) if path in (None, "")]:
        raise InputError(f"{columns.describe_row(empty_rows[0])} has no {column}", code="missing_value")
    normalized_paths = [str(path).replace("\\", "/").removeprefix("./") for path in raw_paths]
    if invalid_rows := [row for row, path in enumerate(normalized_paths) if "\0" in path]:
        raise InputError(
            f"{columns.describe_row(invalid_rows[0])} has a NUL character in its {column}",
            code="invalid_value",
        )
    base_directory = (
        location.name.rstrip("/") if location.is_directory else posixpath.dirname(location.name) or "."
    )
    has_labels_files = origins is not None and location.is_directory
    origins = origins or [""] * len(raw_paths)
    table_paths = [
        path if _is_absolute(path) else posixpath.join(posixpath.dirname(origin), path)
        for origin, path in zip(origins, normalized_paths, strict=True)
    ]

    def open_images(relative_paths: list[str]) -> tuple[str, FileSystem, list[str], list[str]]:
        root, names = _split_common_root(
            [_resolve_path(base_directory, path) for path in relative_paths], columns
        )
        filesystem = options.open_filesystem(root)
        return root, filesystem, *_match_unicode_forms(filesystem, names)

    list_images = cache(
        lambda: list(filter(is_image_name, options.open_filesystem(base_directory).walk_files("")))
    )
    root, filesystem, names, missing = open_images(table_paths)
    if len(missing) == len(names) and not any(map(_is_absolute, table_paths)):
        root, filesystem, names, missing = open_images(
            _find_by_stem(table_paths, origins, list_images(), columns)
        )
    if len(set(names)) < len(names):
        ((repeated, _),) = Counter(names).most_common(1)
        first, second, *_ = (row for row, name in enumerate(names) if name == repeated)
        raise InputError(
            f"{columns.describe_row(first)} and {columns.describe_row(second)} both name "
            f"{normalized_paths[first]}; give "
            "each image one row, with one label",
            code="repeated_image",
        )
    if len(missing) == len(names):
        raise InputError(
            f"none of the images in its column {column} exists, such as {root}/{names[0]}. Each must be a "
            f"path that starts at {base_directory} unless it is absolute, or name one image below that",
            code="missing_images",
        )
    warnings = [
        f"No file exists for {len(missing):,} of the rows of {location.name}, such as {root}/{missing_name}."
        for missing_name in missing[:1]
    ]
    if has_labels_files:
        normalized_paths = list(map(_get_directory_id, table_paths, origins))
        warnings += _describe_unlisted_images(
            location.name, list_images(), origins, len(names) - len(missing)
        )
    path_ids = np.array([normalise_accents(path) for path in normalized_paths], dtype=object)
    if len(set(path_ids)) < len(path_ids):
        raise InputError(
            f"two images have the id {Counter(path_ids).most_common(1)[0][0]!r}; give each its path",
            code="repeated_id",
        )
    ids = None if columns.roles.get("id") == column else columns.read_texts("id")
    table = Table.from_columns(
        ImageFiles(filesystem, names),
        columns,
        path_ids if ids is None else ids,
        ignored,
        "image paths" if ids is None else None,
    )
    # A list may hold the paths beside its ids, and the two must then agree.
    other_columns = table.other_columns if ids is None else {**table.other_columns, column: lambda: path_ids}
    return replace(table, other_columns=other_columns, warnings=warnings)


def _find_by_stem(
    paths: list[str], origins: Sequence[str], images: list[str], columns: TableColumns
) -> list[str]:
    """Returns for each of `paths`, which may lack extension and directories, the one of `images` that fits.

    A path that fits none is returned unchanged. The table `train.csv` prefers the images in `train_images/`.
    """
    images_by_name = defaultdict[str, list[str]](list)
    for image in images:
        name = normalise_accents(image.rpartition("/")[2])
        for spelling in (name, name.rpartition(".")[0]):
            images_by_name[spelling].append(image)
    resolved_paths = []
    for row, (path, origin) in enumerate(zip(paths, origins, strict=True)):
        *directories, name = normalise_accents(path).split("/")
        matches = [
            image
            for image in images_by_name.get(name, ())
            if set(directories) <= set(normalise_accents(image).split("/")[:-1])
        ]
        if splits := parse_splits(origin):
            image_splits = {image: parse_splits(posixpath.dirname(image)) for image in matches}
            # An erased image must not resolve to another with its stem, across the test split's boundary.
            matches = [image for image in matches if image_splits[image] == splits] or [
                image
                for image in matches
                if not image_splits[image] or "test" not in splits | image_splits[image]
            ]
        if len(matches) > 1:
            raise InputError(
                f"{columns.describe_row(row)} names {path!r}, which is ambiguous: it could mean "
                f"{format_names(sorted(matches))}. Write the whole paths in the table",
                code="ambiguous_stem",
            )
        resolved_paths.append(matches[0] if matches else path)
    return resolved_paths


def _get_directory_id(path: str, origin: str) -> str:
    """Returns the id that an image folder gives `path`: without `train/`, and with any held-out directory."""
    splits = parse_splits(origin)
    if (
        "/" not in origin
        and len(splits) == 1
        and splits != {"train"}
        and not parse_splits(posixpath.dirname(path))
    ):
        return f"{splits.pop()}/{path}"
    return path.removeprefix("train/")


def _describe_unlisted_images(
    name: str, images: list[str], origins: Sequence[str], row_count: int
) -> list[str]:
    if len(images) <= row_count:
        return []
    return [
        f"{len(images) - row_count:,} images in {name} have no row in {format_names(sorted(set(origins)))}, "
        "and were left out."
    ]


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or "://" in path


def _match_unicode_forms(filesystem: FileSystem, names: list[str]) -> tuple[list[str], list[str]]:
    """Returns `names` in the Unicode normal form that `filesystem` stores, and those that do not exist."""
    missing = filesystem.find_missing(names)
    for form in ("NFC", "NFD"):
        name_by_variant = {unicodedata.normalize(form, name): name for name in missing}
        if name_by_variant := {variant: name for variant, name in name_by_variant.items() if variant != name}:
            missing_variants = set(filesystem.find_missing(list(name_by_variant)))
            variant_by_name = {
                name: variant for variant, name in name_by_variant.items() if variant not in missing_variants
            }
            names, missing = (
                [variant_by_name.get(name, name) for name in names],
                [name for name in missing if name not in variant_by_name],
            )
    return names, missing


def _resolve_path(base_directory: str, path: str) -> str:
    full_path = path if _is_absolute(path) else f"{base_directory}/{path}"
    scheme, separator, rest = full_path.rpartition("://")
    return scheme + separator + posixpath.normpath(rest)


def _split_common_root(paths: list[str], columns: TableColumns) -> tuple[str, list[str]]:
    """Returns the deepest directory that holds all `paths`, and the paths relative to it."""

    def get_volume(path: str) -> str:
        return "/".join(path.split("/", 3)[:3]) if "://" in path else "/" * path.startswith("/")

    if mismatched_row := next(
        (row for row, path in enumerate(paths) if get_volume(path) != get_volume(paths[0])), None
    ):
        raise InputError(
            f"{columns.describe_row(mismatched_row)} names {paths[mismatched_row]}, "
            f"and {columns.describe_row(0)} names "
            f"{paths[0]}; all images must be on one disk or in one bucket",
            code="mixed_locations",
        )
    root, slash, _ = posixpath.commonprefix([min(paths), max(paths)]).rpartition("/")
    return (root, [path[len(root) + 1 :] for path in paths]) if slash else (".", paths)
