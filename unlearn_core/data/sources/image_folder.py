"""An image folder: `train/CLASS/...` beside `test/` or `val/`, or class folders alone.

Kaggle's ImageNet and Tiny-ImageNet keep the labels of their validation images in a file.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.class_names import normalise_accents
from unlearn_core.data.columns import suggest_column_option
from unlearn_core.data.io.csv_reader import read_columns
from unlearn_core.data.io.filesystem import FileSystem, ImageFiles, is_hidden
from unlearn_core.data.sources import labels_file
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions, encode_labels
from unlearn_core.data.sources.tabular.source_builder import describe_joined_splits
from unlearn_core.errors import InputError, build_unknown_name_error

DIRECTORY_COLUMN = "sub-folder"
"""The key in a sample table's `other_columns` that gives the directory of each image."""

_TEST_DIRECTORIES = ("test/", "val/", "valid/", "validation/")
_KAGGLE_LABELS, _KAGGLE_IMAGES = "LOC_val_solution.csv", "ILSVRC/Data/CLS-LOC/"
_TINY_LABELS = "val/val_annotations.txt"
# Any other file counts as an image, so that an unsupported format raises an error and is not skipped.
_SIDECAR_SUFFIXES = (
    ".txt",
    ".json",
    ".jsonl",
    ".csv",
    ".tsv",
    ".parquet",
    ".yaml",
    ".xml",
    ".md",
    ".db",
    ".ini",
)


def recognises(location: DataLocation) -> bool:
    return location.is_directory


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    filesystem = location.filesystem
    assert filesystem
    if options.input_kind == "vectors":
        raise InputError(
            f"vectors are needed, so {filesystem.root} must be a .npz or Parquet file, or hold Parquet parts",
            code="needs_vectors",
        )
    if not options.labels_file and labels_file.find_labels_files(filesystem, options):
        return labels_file.read(location, options)
    entries = set(filesystem.list_directory(""))
    if any(name.endswith("/") and f"{name[:-1]}_stats.json" in entries for name in entries):
        raise InputError(
            f"{filesystem.root} is img2dataset's output, whose directories are not classes; write it with "
            "--output_format webdataset, or name it in data.table with columns: {image: key}",
            code="unsupported_format",
        )
    if roles := sorted(options.columns.model_fields_set - {"id", "group"}):
        raise InputError(
            f"{filesystem.root} is a folder of images, so it has no {roles[0]} column", code="missing_column"
        )
    label_list = _read_label_list(filesystem, options)
    train_directory, test_directories, warnings = _find_split_directories(
        filesystem, has_label_list=label_list is not None
    )
    train = None if train_directory is None else _SplitDirectory.from_directory(filesystem, train_directory)
    test = _SplitDirectory.from_held_out(filesystem, test_directories, label_list)
    if not label_list:
        warnings += [
            f"The classes of {filesystem.root} are its directories, and {name} was not read. If that holds "
            f"the labels, {suggest_column_option('label')}."
            for name in labels_file.list_tables(filesystem)
            if PurePosixPath(name).stem == "metadata"
        ][:1]
    parts = [part for part in (train, test) if part]
    labels = sorted({label for part in parts for label in part.labels if label is not None})
    return DataSource(
        name=filesystem.root,
        labels=labels,
        train=train.to_sample_table(labels) if train else None,
        test=test.to_sample_table(labels) if test else None,
        marks_parts=train_directory != "",
        fingerprint=lambda: "",  # its ids are paths
        side=parts[0].images.compute_typical_side,
        unlabelled_message=next(filter(None, (part.why_unlabelled for part in parts)), ""),
        unknown_test_label=_describe_unknown_test_label(train, test) if train and test else "",
        one_id_space=len(test_directories) > 1,
        test_directory=f"{PurePosixPath(test_directories[0]).name}/" if test_directories else "",
        warnings=warnings,
    )


@dataclass(frozen=True)
class _LabelList:
    """The labels of validation images that share one directory."""

    source: str
    rows: Iterable[tuple[int, list[str]]]
    """Each line's number, with an image's name and text that starts with its class."""

    @classmethod
    def from_kaggle(cls, source: str, content: bytes) -> "_LabelList":
        return cls(source, read_columns(content, source, ("ImageId", "PredictionString")))

    @classmethod
    def from_tiny_imagenet(cls, source: str, content: bytes) -> "_LabelList":
        """Reads lines of a file's name, its class and a box, which have no header."""
        try:
            lines = [line.split() for line in content.decode("utf-8-sig").splitlines()]
        except UnicodeDecodeError as error:
            raise InputError(f"{source} is not UTF-8 text", code="not_utf8") from error
        rows = [(line, cells) for line, cells in enumerate(lines, 1) if len(cells) > 1]
        return cls(source, [(line, [PurePosixPath(name).stem, label]) for line, (name, label, *_) in rows])

    def get_labels(self, files: Sequence[str]) -> list[str | None]:
        """Returns the class of each of `files`."""
        label_by_image: dict[str, str] = {}
        for line, (image, text) in self.rows:
            label = text.split()[0]
            if label_by_image.setdefault(image, label) != label:
                raise InputError(f"{self.source}:{line}: {image} has two labels", code="conflicting_labels")
        labels = [label_by_image.get(PurePosixPath(name).stem) for name in files]
        if None in labels:
            raise InputError(
                f"{self.source} has no label for {files[labels.index(None)]}", code="missing_labels"
            )
        return labels


@dataclass(frozen=True)
class _SplitDirectory:
    """The images under one directory."""

    directory: str
    images: ImageFiles
    ids: list[str]
    labels: list[str | None]

    @classmethod
    def from_directory(
        cls, filesystem: FileSystem, directory: str, label_list: _LabelList | None = None
    ) -> "_SplitDirectory":
        files = sorted(
            (name for name in filesystem.walk_files(directory) if _is_image(name)), key=normalise_accents
        )
        if not files:
            raise InputError(f"{filesystem.root}/{directory} holds no images", code="no_images")
        ids = [normalise_accents(name.removeprefix(directory)) for name in files]
        class_directories = [name.partition("/")[0] if "/" in name else None for name in ids]
        labels = label_list.get_labels(files) if label_list else class_directories
        return cls(directory, ImageFiles(filesystem, files), ids, labels)

    @classmethod
    def from_held_out(
        cls, filesystem: FileSystem, directories: Sequence[str], label_list: _LabelList | None
    ) -> "_SplitDirectory | None":
        """Joins `directories`. If there are several, each id starts with its directory's name."""
        parts = [cls.from_directory(filesystem, directory, label_list) for directory in directories]
        if len(parts) < 2:
            return next(iter(parts), None)
        return cls(
            " or ".join(directories),
            ImageFiles(filesystem, [name for part in parts for name in part.images.names]),
            [f"{PurePosixPath(part.directory).name}/{name}" for part in parts for name in part.ids],
            [label for part in parts for label in part.labels],
        )

    @property
    def why_unlabelled(self) -> str:
        if None not in self.labels:
            return ""
        return (
            f"{self.images.filesystem.root}/{self.images.names[self.labels.index(None)]} is not in a class's "
            f"folder, and the data needs labels; the layout is {self.directory}CLASS/IMAGE, or a flat val/ "
            f"with data.labels naming a file like {_KAGGLE_LABELS}"
        )

    def to_sample_table(self, labels: Sequence[str]) -> SampleTable:
        return SampleTable(
            reader=self.images,
            rows=np.arange(len(self.ids)),
            labels=encode_labels(self.labels, labels),
            ids=np.array(self.ids, dtype=object),
            other_columns={DIRECTORY_COLUMN: partial(_get_parent_directories, self.ids)},
        )


def _is_image(name: str) -> bool:
    return not name.lower().endswith(_SIDECAR_SUFFIXES)


def _get_parent_directories(ids: Sequence[str]) -> np.ndarray:
    return np.array([name.rpartition("/")[0] or "." for name in ids], dtype=object)


def _read_label_list(filesystem: FileSystem, options: ReadOptions) -> _LabelList | None:
    if options.labels_file:
        return _LabelList.from_kaggle(str(options.labels_file), options.labels_file.read_bytes())
    if _KAGGLE_LABELS in filesystem.list_directory(""):
        return _LabelList.from_kaggle(
            f"{filesystem.root}/{_KAGGLE_LABELS}", filesystem.read(_KAGGLE_LABELS)[0]
        )
    has_tiny_labels = "val/" in filesystem.list_directory("") and PurePosixPath(
        _TINY_LABELS
    ).name in filesystem.list_directory("val/")
    if has_tiny_labels and _list_subdirectories(filesystem, "val/") == [
        "images/"
    ]:  # else they were sorted into classes
        return _LabelList.from_tiny_imagenet(
            f"{filesystem.root}/{_TINY_LABELS}", filesystem.read(_TINY_LABELS)[0]
        )
    return None


def _find_split_directories(
    filesystem: FileSystem, has_label_list: bool
) -> tuple[str | None, list[str], list[str]]:
    """Returns the training and test directories, and any warning. With no splits, the first is the root."""
    base = _KAGGLE_IMAGES if "ILSVRC/" in filesystem.list_directory("") else ""
    directories = {name.lower(): base + name for name in _list_subdirectories(filesystem, base)}
    train = directories.get("train/")
    test_directories = [directories[name] for name in _TEST_DIRECTORIES if name in directories]
    # A class may be called "train", as in CIFAR-100. Its folder then holds images, not folders.
    is_single_split = len(directories) == 1 and bool(
        _list_subdirectories(filesystem, next(iter(directories.values())))
    )
    has_only_splits = directories.keys() <= {"train/", *_TEST_DIRECTORIES} and (
        len(directories) > 1 or is_single_split
    )
    if not (
        has_only_splits or (train and test_directories) or (train and _list_subdirectories(filesystem, train))
    ):
        return "", [], []
    if not test_directories or has_label_list:  # Kaggle's test/ has no labels at all
        return train, test_directories[-1:], []
    labelled = [directory for directory in test_directories if _has_classes(filesystem, directory)]
    # `test/` is often a link to `val/`.
    targets = [Path(filesystem.root, directory).resolve() for directory in labelled]
    labelled = [
        directory for index, directory in enumerate(labelled) if targets[index] not in targets[:index]
    ]
    warnings = [describe_joined_splits(filesystem.root)] if len(labelled) > 1 else []
    if labelled and labelled[0] != test_directories[0]:
        warnings.append(
            f"{filesystem.root}/{test_directories[0]} has no labels, so {labelled[0]} is the test part."
        )
    return train, labelled or test_directories[:1], warnings


def _has_classes(filesystem: FileSystem, directory: str) -> bool:
    """Whether `directory` has subdirectories, other than the one in which Tiny-ImageNet keeps all images."""
    return _list_subdirectories(filesystem, directory) not in ([], ["images/"])


def _list_subdirectories(filesystem: FileSystem, directory: str) -> list[str]:
    return [
        name for name in filesystem.list_directory(directory) if name.endswith("/") and not is_hidden(name)
    ]


def _describe_unknown_test_label(train: _SplitDirectory, test: _SplitDirectory) -> str:
    classes = sorted({label for label in train.labels if label is not None})
    unknown_labels = sorted({label for label in test.labels if label is not None} - set(classes))
    if not unknown_labels:
        return ""
    return (
        f"{test.images.filesystem.root}/{test.directory} has a class that {train.directory} lacks: "
        f"{build_unknown_name_error('class', unknown_labels[0], classes)}"
    )
