"""NumPy's .npz: the arrays `x`, `y`, `ids` and `groups`, either bare or after `train_` and `test_`."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from unlearn_core.data.columns import convert_to_text, suggest_column_option
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.npz_images import read_image_arrays
from unlearn_core.data.sources.tabular.labels import has_hidden_labels
from unlearn_core.data.sources.tabular.source_builder import Table, TableSplit, build_source_from_splits
from unlearn_core.data.sources.tabular.vector_reader import VectorReader, compute_block_rows, has_magic_bytes
from unlearn_core.errors import InputError, build_unknown_name_error, prefix_errors

_DEFAULT_ARRAY_NAMES = {"vector": "x", "label": "y", "id": "ids", "group": "groups"}
_VALIDATION_PREFIXES = ("val_", "valid_", "validation_")
# What zipfile and NumPy raise for a damaged archive. NumPy parses an array's header as Python.
_CORRUPTION_ERRORS = (
    ValueError,
    EOFError,
    OSError,
    RuntimeError,
    MemoryError,
    SyntaxError,
    TypeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def recognises(location: DataLocation) -> bool:
    return has_magic_bytes(location, b"PK\3\4")


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    with prefix_errors(location.name):
        return _read_source(location, options)


def _read_source(location: DataLocation, options: ReadOptions) -> DataSource:
    archive = _NpzArchive(location, options)
    shapes = archive.read_shapes()
    if any(len(shape) > 2 for shape in shapes.values()) and options.input_kind != "vectors":
        vector_names = (archive.resolve_name("vector", prefix) for prefix in ("", "train_", "test_"))
        if options.input_kind == "images" or not any(len(shapes.get(name, ())) == 2 for name in vector_names):
            return read_image_arrays(location, options, shapes, archive.read_array, archive.read_classes())
    if "split" in options.columns.model_fields_set:
        raise InputError(
            "a .npz file has no split column: its parts are named train_ and test_", code="missing_column"
        )
    marks_parts = archive.has_vectors("train_") or archive.has_vectors("test_")
    if not (marks_parts or archive.has_vectors("")) and any(len(shape) > 2 for shape in shapes.values()):
        raise InputError(
            "it holds images and no vectors; a sweep names such a file in data.table", code="needs_vectors"
        )
    if marks_parts and archive.has_vectors(""):
        raise InputError(
            "it holds vectors both with and without train_ or test_ before their name", code="ambiguous_split"
        )
    prefixes = [prefix for prefix in ("train_", "test_") if archive.has_part(prefix)] if marks_parts else [""]
    parts = {prefix: TableSplit.from_table(archive.read_table(prefix)) for prefix in prefixes}
    train, test, warnings = parts.get("train_") or parts.get(""), parts.get("test_"), []
    if train and test and test.table.labels is not None and has_hidden_labels(test.labels):
        validation_prefix = next(filter(archive.has_vectors, _VALIDATION_PREFIXES), None)
        test = TableSplit.from_table(archive.read_table(validation_prefix)) if validation_prefix else None
        fallback_message = (
            f"{validation_prefix}x is the test part"
            if validation_prefix
            else "it has no test part of its own"
        )
        warnings.append(f"The test labels of {location.name} are hidden, so {fallback_message}.")
    unlabelled_prefix = next((prefix for prefix, part in parts.items() if part.table.labels is None), "")
    return build_source_from_splits(
        location,
        options,
        train,
        test,
        marks_parts=marks_parts,
        why_unlabelled="it needs labels, and has an "
        f"{build_unknown_name_error('array', unlabelled_prefix + 'y', archive.names)}; "
        f"{suggest_column_option('label')}",
        warnings=warnings,
        classes=archive.read_classes(),
    )


class _NpzArchive:
    """Arrays by name, in any letter case. Nothing is unpickled."""

    def __init__(self, location: DataLocation, options: ReadOptions) -> None:
        assert location.file
        self._location, self._path, self._options = location, Path(location.file), options
        with _translate_read_errors("it"), zipfile.ZipFile(self._path) as archive:
            self.names = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

    def has_vectors(self, prefix: str) -> bool:
        return self.resolve_name("vector", prefix) in self.names

    def has_part(self, prefix: str) -> bool:
        return self.has_vectors(prefix) or self.resolve_name("label", prefix) in self.names

    def read_classes(self) -> list[str] | None:
        if "classes" not in self.names:
            return None
        return convert_to_text("classes", self.read_array("classes"), unique=True).tolist()

    def read_table(self, prefix: str) -> Table:
        names = {role: self.resolve_name(role, prefix) for role in _DEFAULT_ARRAY_NAMES}
        with self._open_member(names["vector"]) as file:
            shape, _, dtype = _read_array_header(file)
        if len(shape) != 2 or dtype.kind not in "fiub" or 0 in shape:
            raise InputError(
                f"{names['vector']} must be numbers in rows and columns, not {dtype} of shape {shape}",
                code="invalid_shape",
            )
        row_count, width = shape
        if "label" in self._options.columns.model_fields_set and names["label"] not in self.names:
            raise build_unknown_name_error("array", names["label"], self.names)
        arrays = {
            role: self.read_array(name)
            for role, name in names.items()
            if role != "vector" and name in self.names
        }
        if self._options.tags and arrays.get("label", np.empty(0)).shape[1:] == (len(self._options.classes),):
            arrays["label"] = _reduce_to_single_label(names["label"], arrays["label"], self._options.tags)
        texts = {
            role: convert_to_text(names[role], array, row_count, role == "id")
            for role, array in arrays.items()
        }
        read_blocks = partial(self._iter_blocks, names["vector"])
        return Table(
            VectorReader(
                self._location,
                names["vector"],
                row_count,
                width,
                read_blocks,
                texts.get("id"),
                self._options.scratch,
            ),
            labels=texts.get("label"),
            labels_are_numbers="label" in arrays and arrays["label"].dtype.kind in "fiu",
            ids=texts.get("id"),
            groups=texts.get("group"),
            other_columns={
                name.removeprefix(prefix): cache(partial(self._read_other_column, name, row_count))
                for name, other_shape in self.read_shapes().items()
                if name not in (*names.values(), "classes")
                and other_shape[:1] == (row_count,)
                and not name.startswith("test_" if prefix != "test_" else "train_")
            },
        )

    def resolve_name(self, role: str, prefix: str) -> str:
        """Returns the user's array name for `role` if the file has it, and otherwise the default."""
        columns = self._options.columns
        configured_name = prefix + getattr(columns, role).lower()
        is_renamed = getattr(columns, role) != role
        default_name = prefix + _DEFAULT_ARRAY_NAMES[role]
        if configured_name in self.names and (
            is_renamed or (role in columns.model_fields_set and default_name not in self.names)
        ):
            return configured_name
        # The names of ids and groups may have been given only for the header of a list.
        if is_renamed and role in columns.model_fields_set and role in ("vector", "label"):
            return configured_name
        return default_name

    def read_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each member that is an array."""
        shapes = {}
        for name in self.names:
            with suppress(InputError), self._open_member(name) as file:
                shapes[name] = _read_array_header(file)[0]
        return shapes

    def _read_other_column(self, name: str, row_count: int) -> np.ndarray | None:
        try:
            return convert_to_text(name, self.read_array(name), row_count)
        except InputError:
            return None

    def read_array(self, name: str) -> np.ndarray:
        with self._open_member(name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def _iter_blocks(self, name: str) -> Iterator[np.ndarray]:
        with self._open_member(name) as file:
            (row_count, width), is_fortran_order, dtype = _read_array_header(file)
            if is_fortran_order:  # no row is whole until the last column has been read
                yield self.read_array(name)
                return
            block_rows = compute_block_rows(width * dtype.itemsize)
            for start in range(0, row_count, block_rows):
                count = min(block_rows, row_count - start)
                yield np.frombuffer(file.read(count * width * dtype.itemsize), dtype).reshape(count, width)
            if file.read(1):  # reaching the end also makes zipfile test the checksum
                raise ValueError("it is longer than its header says")

    @contextmanager
    def _open_member(self, name: str) -> Iterator[IO[bytes]]:
        if name not in self.names:
            raise build_unknown_name_error("array", name, self.names)
        with (
            _translate_read_errors(name),
            zipfile.ZipFile(self._path) as archive,
            archive.open(self.names[name]) as file,
        ):
            yield file


def _reduce_to_single_label(name: str, matrix: np.ndarray, tags: Sequence[int]) -> np.ndarray:
    """Returns for each row of `matrix` [n, C] the first positive of `tags`, or else another output."""
    if not np.isin(matrix, (0, 1)).all():
        raise InputError(
            f"{name} has a column for each output, so it must hold only 0 and 1", code="invalid_label"
        )
    order = np.array([*tags, *(output for output in range(matrix.shape[1]) if output not in tags)])
    is_positive = matrix[:, order].astype(bool)
    return order[np.where(is_positive.any(axis=1), is_positive.argmax(axis=1), -1)]


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _CORRUPTION_ERRORS as error:
        if "pickle" in str(error):
            raise InputError(
                f"cannot read {name}: {error}; save text with .astype(str)", code="pickled_array"
            ) from error
        raise InputError(
            f"cannot read {name}, so the file may be damaged: {error!s:.200}", code="damaged_file"
        ) from error


def _read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns the shape, the Fortran-order flag and the dtype of the array in `file`."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
