"""The contract of every data format, and stub formats that one registration adds."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from orchestration.cli import app
from tests.support.image_tables import (
    ImageRecord,
    encode_array,
    write_arrow_directory,
    write_image_arrays,
    write_kaggle_directory,
    write_labelled_splits,
    write_parquet_parts,
    write_path_table,
    write_tar_shards,
)
from tests.support.sweeps import get_metric_mean, run_sweep_in_process
from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.catalog import InMemoryArray, SampleTable
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.sources import FORMATS, DataLocation, DataSource, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog, encode_labels
from unlearn_core.errors import InputError

CLASSES = ["blue", "green", "red"]
PIXELS = ImagePreprocessing(size=8)


@dataclass(frozen=True)
class ExampleSplit:
    """The training or test data of an example."""

    labels: np.ndarray
    colours: np.ndarray
    """[n, 3] uint8. Each is stored as a vector, or as an image of that one colour."""

    @property
    def vectors(self):
        return self.colours.astype(np.float32) / 255

    @property
    def images(self):
        return np.tile(self.colours[:, None, None], (1, 8, 8, 1))


def generate_colour_splits(seed=0):
    """Returns training and test data, sorted by class. The first two training rows are copies."""
    generator, parts = np.random.default_rng(seed), []
    for rows_per_class in (30, 5):
        label_indices = np.repeat(np.arange(3), rows_per_class)
        colours = 200 * np.eye(3)[2 - label_indices] + generator.integers(0, 50, (len(label_indices), 3))
        parts.append(ExampleSplit(np.array(CLASSES)[label_indices], colours.astype(np.uint8)))
    parts[0].colours[1] = parts[0].colours[0]
    return parts


def write_image_directory(path, train, test):
    for split, part in (("train", train), ("test", test)):
        for index, (label, image) in enumerate(zip(part.labels, part.images, strict=True)):
            (path / split / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path / split / label / f"{index:03}.png")


def write_npz(path, train, test):
    with path.open("wb") as file:
        np.savez(file, train_x=train.vectors, train_y=train.labels, test_x=test.vectors, test_y=test.labels)


def write_parquet(path, train, test):
    columns = {
        "vector": [*train.vectors, *test.vectors],
        "label": np.concatenate([train.labels, test.labels]),
        "split": ["train"] * len(train.labels) + ["test"] * len(test.labels),
    }
    pq.write_table(pa.table(columns), path)


def _build_records(train, test):
    return [
        ImageRecord(f"{split}-{index:03}", encode_array(image), str(label), split)
        for split, part in (("train", train), ("test", test))
        for index, (label, image) in enumerate(zip(part.labels, part.images, strict=True))
    ]


def adapt_writer(write):
    return lambda path, train, test: write(path, _build_records(train, test))


def write_feature_parts(path, train, test):
    path.mkdir(exist_ok=True)
    for name, part, rows in (
        ("train-0", train, slice(50)),
        ("train-1", train, slice(50, None)),
        ("test-0", test, slice(None)),
    ):
        pq.write_table(
            pa.table({"vector": list(part.vectors[rows]), "label": part.labels[rows]}),
            path / f"{name}.parquet",
        )


class StubFileFormat:
    """A stub format: a file that has `STUB_INFO`, and then JSON with vectors and labels."""

    def write(self, path, train, test):
        parts = [{"x": self._get_values(part).tolist(), "y": part.labels.tolist()} for part in (train, test)]
        path.write_text("TOY" + json.dumps(parts))

    def recognises(self, location):
        return location.file is not None and location.file.read_bytes().startswith(b"TOY")

    def read(self, location, options):
        return self._build_source(location.name, location.file, np.float32, width=3)

    def _get_values(self, part):
        return part.vectors

    def _build_source(self, name, file, dtype, **shape):
        try:
            parts = json.loads(file.read_text().removeprefix("TOY"))
        except ValueError as error:
            raise InputError(f"{name} is damaged") from error
        labels, listings = sorted(set(parts[0]["y"])), []
        for part in parts:
            rows, reader = np.arange(len(part["y"])), InMemoryArray(np.array(part["x"], dtype))
            ids, label_indices = rows.astype(str).astype(object), encode_labels(part["y"], labels)
            listings.append(SampleTable(reader, rows, label_indices, ids, ids_are_row_numbers=True))
        fingerprint = partial(compute_file_digest, file)
        return DataSource(name, labels, *listings, marks_parts=True, fingerprint=fingerprint, **shape)


class StubDirectoryFormat(StubFileFormat):
    """A stub format: a directory with such a file, of images. It must not be read as an image folder."""

    def write(self, path, train, test):
        path.mkdir(exist_ok=True)
        super().write(path / "images.toy", train, test)

    def recognises(self, location):
        return location.filesystem is not None and "images.toy" in location.filesystem.list_directory("")

    def read(self, location, options):
        return self._build_source(location.name, Path(location.name, "images.toy"), np.uint8, side=lambda: 8)

    def _get_values(self, part):
        return part.images


STUB_FORMATS = {"toy file": StubFileFormat(), "toy folder": StubDirectoryFormat()}
EXAMPLES: dict[str, Callable | DataLocation] = {
    "image folder": write_image_directory,
    "npz": write_npz,
    "Parquet": write_parquet,
    "Parquet: parts of vectors": write_feature_parts,
    "Parquet: parts of images": adapt_writer(write_parquet_parts),
    "Parquet: paths": adapt_writer(partial(write_path_table, name="labels.parquet")),
    "CSV": adapt_writer(write_path_table),
    "webdataset": adapt_writer(write_tar_shards),
    "webdataset: compressed": adapt_writer(partial(write_tar_shards, suffix=".tar.gz")),
    "npz: images": adapt_writer(write_image_arrays),
    "Arrow": adapt_writer(write_arrow_directory),
    "labels file": adapt_writer(write_labelled_splits),
    "labels file: one-hot": adapt_writer(partial(write_labelled_splits, name="_classes.csv")),
    "labels file: stems": adapt_writer(write_kaggle_directory),
    "named": DataLocation("digits"),
    **{name: toy.write for name, toy in STUB_FORMATS.items()},
}
"""For each format, a function that writes data in it, or else public data. A new format needs one here.

A name may go on after a colon, for a further form of that format.
"""

every_format = pytest.mark.parametrize("name", list({**FORMATS, **EXAMPLES}))
written_formats = pytest.mark.parametrize("name", [name for name in EXAMPLES if callable(EXAMPLES[name])])


@pytest.fixture(autouse=True)
def toys_are_registered(monkeypatch):
    for name, toy in STUB_FORMATS.items():
        monkeypatch.setitem(FORMATS, name, toy)


def write_example(name, directory, seed=0):
    if not callable(EXAMPLES[name]):
        return EXAMPLES[name]
    return resolve_location(
        EXAMPLES[name](directory / "data", *generate_colour_splits(seed)) or directory / "data"
    )


def get_preprocessing(source):
    return None if source.width else PIXELS


def read_inputs(source, listing, rows):
    """Returns the inputs at `rows` of `listing`, read in this process."""
    inputs = listing.reader.load_inputs(rows, get_preprocessing(source))
    return inputs.index_select(0, torch.arange(len(rows))).numpy()


@every_format
def test_only_one_format_recognises_example(name, tmp_path):
    location = write_example(name, tmp_path)
    matching_formats = {format_name for format_name, format in FORMATS.items() if format.recognises(location)}
    assert (
        matching_formats - {"image folder"} <= {name.partition(":")[0]} <= matching_formats
    )  # it takes any folder that no other format does


@pytest.mark.parametrize("name", [*FORMATS, *STUB_FORMATS])
def test_unknown_file_or_name_is_not_recognised(name, tmp_path):
    for text in ("", "some notes"):
        (tmp_path / "notes").write_text(text)
        assert not FORMATS[name].recognises(resolve_location(tmp_path / "notes"))
    assert not FORMATS[name].recognises(DataLocation("no such data"))


@every_format
def test_rows_have_labels_and_unique_ids(name, tmp_path):
    source = open_source(write_example(name, tmp_path))
    assert source.marks_parts and (source.width is None) != (source.side is None)
    for listing in (source.train, source.test):
        assert len(listing) == len(set(listing.rows)) == len(set(listing.ids)) == len(listing.ids) > 0
        assert all(isinstance(sample_id, str) for sample_id in listing.ids)
        assert listing.labels.dtype == np.int64 and set(listing.labels) == set(range(len(source.labels)))
    catalog = build_catalog(source)
    assert (len(catalog.train), len(catalog.test)) == (len(source.train), len(source.test))


@written_formats
def test_written_data_round_trips(name, tmp_path):
    source = open_source(write_example(name, tmp_path))
    assert list(source.labels) == CLASSES
    assert source.width == 3 if source.width else source.side() == 8
    for listing, part in zip((source.train, source.test), generate_colour_splits(), strict=True):
        assert [source.labels[label] for label in listing.labels] == part.labels.tolist()
        expected = part.vectors if source.width else part.images
        np.testing.assert_array_equal(read_inputs(source, listing, listing.rows), expected)


@every_format
def test_pickled_shards_match_reader_in_any_order(name, tmp_path):
    source = open_source(write_example(name, tmp_path))
    order = np.random.default_rng(0).permutation(len(source.train))[:-3]
    selection = source.train.select(order)
    expected = read_inputs(source, source.train, source.train.rows)[order]
    np.testing.assert_array_equal(read_inputs(source, selection, selection.rows), expected)

    shard_values = []
    for shard in selection.shards:
        values, digest = pickle.loads(pickle.dumps(shard)).read(get_preprocessing(source))
        assert (len(values), digest) == (len(shard), shard.compute_digest())
        shard_values.append(values)
    np.testing.assert_array_equal(np.concatenate(shard_values), expected)


@written_formats
def test_only_duplicates_share_digest(name, tmp_path):
    listing = open_source(write_example(name, tmp_path)).train
    rows = listing.rows[[5, 0, 1, 40]]
    digests, sizes = listing.reader.compute_row_digests(rows), listing.reader.get_row_sizes(rows)
    assert digests[1] == digests[2] and len(set(digests)) == 3
    assert len(sizes) == 4 and sizes[1] == sizes[2]


@written_formats
def test_shard_digest_depends_on_content_not_path(name, tmp_path):
    def describe_first_shard(directory, seed):
        directory.mkdir(exist_ok=True)
        source = open_source(write_example(name, directory, seed))
        shard = source.train.shards[0]
        return (
            shard.compute_digest(),
            shard.get_change_token(),
            source.fingerprint(),
            source.train.ids_are_row_numbers,
        )

    digest, stamp, fingerprint, has_row_number_ids = describe_first_shard(tmp_path / "here", seed=0)
    assert describe_first_shard(tmp_path / "there", seed=0)[0] == digest
    new_digest, new_stamp, new_fingerprint, _ = describe_first_shard(tmp_path / "here", seed=1)
    assert new_digest != digest
    assert stamp is None or new_stamp != stamp
    assert not has_row_number_ids or new_fingerprint != fingerprint


@written_formats
def test_truncated_data_raises_input_error_with_path(name, tmp_path):
    location = write_example(name, tmp_path)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(InputError, match=str(tmp_path / "data")):
        source = open_source(location)
        read_inputs(source, source.train, source.train.rows)


@pytest.mark.parametrize(
    ("name", "key", "model"),
    [
        ("toy file", "features", {}),
        ("Parquet: parts of vectors", "features", {}),
        ("toy folder", "folder", {"backbone": "small-cnn"}),
    ],
)
def test_sweep_reads_format(name, key, model, tmp_path):
    sweep = {
        "name": "toy",
        "data": {key: write_example(name, tmp_path).name},
        "model": {**model, "train": {"epochs": 10, "optimizer": "adam", "lr": 0.03, "batch_size": 16}},
        "forget": [{"classes": ["red"]}],
        "methods": ["mask-logits"],
        "budgets": {"quick": 1},
        "retrain": False,
        "audits": [],
    }
    result = run_sweep_in_process(sweep, tmp_path / "store")
    assert get_metric_mean(result.row("original"), "test_acc") == 1
    masked = result.row("mask-logits")
    assert (get_metric_mean(masked, "test_forget_acc"), get_metric_mean(masked, "test_retain_acc")) == (0, 1)


def mean_colour():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, ["--backbone=linear"]) for name in ("toy file", "Parquet: parts of vectors")),
        *(
            (name, [f"--backbone={__name__}:mean_colour", "--image-size=8"])
            for name in (
                "toy folder",
                "CSV",
                "Parquet: parts of images",
                "webdataset",
                "npz: images",
                "Arrow",
                "labels file: one-hot",
            )
        ),
    ],
)
def test_forget_reads_format(name, flags, tmp_path, monkeypatch):
    def run_cli(*arguments):
        result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.zeros(3)}, "own.pt")
    run_cli("import", "own.pt", *flags, "--classes=red,green,blue", "--out=model")
    data = write_example(name, tmp_path).name
    receipt = run_cli(
        "forget", "model", f"--data={data}", "--classes=red", "--method=mask-logits", "--out=new"
    )
    assert (receipt["measured"][0]["before"], receipt["measured"][0]["after"]) == (1, 0)


def test_table_with_unknown_labels_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.zeros(3)}, "own.pt")
    flags = [f"--backbone={__name__}:mean_colour", "--image-size=8", "--classes=a,b,c", "--out=model"]
    assert CliRunner().invoke(app, ["import", "own.pt", *flags]).exit_code == 0
    request = ["forget", "model", f"--data={write_example('CSV', tmp_path).name}", "--classes=a", "--out=new"]
    with pytest.raises(InputError, match="unknown class 'blue'"):
        CliRunner().invoke(app, request, catch_exceptions=False)
