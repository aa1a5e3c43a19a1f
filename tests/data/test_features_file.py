import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from unlearn_core import InputError
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.sources import ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog


def read_catalog(path, **columns):
    catalog = build_catalog(open_source(resolve_location(path), ReadOptions(ColumnNames(**columns))))
    assert catalog.train.shards[0].compute_digest()
    return catalog


@pytest.fixture
def opened(tmp_path, arrays):
    def open_with(**changes):
        np.savez(
            tmp_path / "f.npz",
            **{name: array for name, array in {**arrays, **changes}.items() if array is not None},
        )
        return read_catalog(tmp_path / "f.npz")

    return open_with


def test_rows_keep_their_label_and_id(opened, arrays):
    train = opened().train
    rows = [int(name.removeprefix("row-")) for name in train.ids]
    assert np.array_equal(
        np.concatenate([shard.read(None)[0] for shard in train.shards]), arrays["train_x"][rows]
    )
    assert np.array_equal(train.labels, arrays["train_y"][rows])


def test_equivalent_encodings_give_same_data(opened, arrays):
    clean = opened()
    named = {f"{split}_y": arrays["classes"][arrays[f"{split}_y"]] for split in ("train", "test")}
    for changes in (
        {
            "train_x": arrays["train_x"].astype(np.float64),
            "train_y": arrays["train_y"].astype(float)[:, None],
        },
        {"train_x": np.asfortranarray(arrays["train_x"]), "classes": arrays["classes"].astype("S")},
        named,
        {**named, "classes": None},
    ):
        other = opened(**changes)
        assert (other.classes, list(other.train.ids)) == (clean.classes, list(clean.train.ids))
        assert np.array_equal(other.test.labels, clean.test.labels)
        assert other.train.shards[0].compute_digest() == clean.train.shards[0].compute_digest()


def test_integer_labels_need_not_start_at_zero(opened, arrays):
    catalog = opened(classes=None, train_y=arrays["train_y"] * 4 + 1, test_y=arrays["test_y"] * 4 + 1)
    assert catalog.classes == ["1", "5", "9", "13", "17", "21"]


def test_invalid_npz_is_rejected_with_cause(opened, arrays, tmp_path):
    nan_features = arrays["train_x"].copy()
    nan_features[17, 3] = np.nan
    for changes, cause in (
        ({"train_x": nan_features}, r"row 17 of train_x \(id 'row-17'\) holds NaN"),
        ({"test_y": None}, "unknown array 'test_y'"),
        ({"test_x": arrays["test_x"][:, :3]}, "16 columns and test_x has 3"),
        ({"train_y": arrays["train_y"][1:]}, "invalid_shape"),
        ({"train_y": arrays["train_y"] + 0.5}, "invalid_column_type"),
        ({"train_y": arrays["train_y"] + 1}, "train_y has an unknown label '6'"),
        ({"train_ids": np.zeros(600, int)}, "train_ids holds '0' 600 times"),
        ({"classes": arrays["classes"].astype(object)}, r"astype\(str\)"),
    ):
        with pytest.raises(InputError, match=cause):
            opened(**changes)
    (tmp_path / "f.npz").write_text("a,b")
    with pytest.raises(InputError, match="unsupported_format"):
        read_catalog(tmp_path / "f.npz")


@pytest.fixture
def parquet(tmp_path, arrays):
    def save(**changes):
        columns = {
            "Embedding": list(arrays["train_x"]),
            "label": arrays["classes"][arrays["train_y"]],
            "ID": arrays["train_ids"],
            "user": np.arange(600) % 60,
            **changes,
        }
        pq.write_table(pa.table(columns), tmp_path / "f.parquet", row_group_size=128)
        return tmp_path / "f.parquet"

    return save


def test_parquet_without_a_test_part_is_split_by_group(parquet, arrays):
    catalog = read_catalog(parquet(), group="user")
    assert (len(catalog.train), len(catalog.test)) == (480, 120)
    assert not set(catalog.train.groups) & set(catalog.test.groups)
    for listing in (catalog.train, catalog.test):
        rows = [int(name.removeprefix("row-")) for name in listing.ids]
        assert np.array_equal(listing.shards[0].read(None)[0], arrays["train_x"][rows])
        assert listing.labels.tolist() == sorted(listing.labels) == arrays["train_y"][rows].tolist()


def test_split_column_defines_splits(parquet):
    catalog = read_catalog(parquet(split=pa.array(["Train", "val", "TEST "] * 200).dictionary_encode()))
    assert {int(name.removeprefix("row-")) % 3 for name in catalog.test.ids} == {2}
    assert len(catalog.train) == 400


def test_invalid_parquet_is_rejected_with_cause(parquet, arrays):
    vectors = list(arrays["train_x"])
    for changes, columns, cause in (
        ({}, {"group": "usr"}, "unknown column 'usr'; the nearest is 'user'"),
        (
            {"Embedding": [*vectors[:300], vectors[300][:5], *vectors[301:]]},
            {},
            "row 300 of Embedding has 5 values",
        ),
        ({"Embedding": [*vectors[:599], None]}, {}, "row 599 of Embedding has 0 values"),
        ({"Embedding": [[None] * 16, *map(np.ndarray.tolist, vectors[1:])]}, {}, r"\(id 'row-0'\) holds NaN"),
        ({"label": [*"ab" * 299, "a", None]}, {}, "row 599 has no label"),
        ({"split": ["trian"] * 600}, {}, "the nearest is 'train'"),
        ({}, {"vector": "label"}, "invalid_column_type"),
    ):
        with pytest.raises(InputError, match=cause):
            read_catalog(parquet(**changes), **columns)


def test_memory_mapped_file_gives_same_shards(opened, arrays, tmp_path, monkeypatch):
    in_memory = opened().train.shards[0]
    monkeypatch.setattr("unlearn_core.data.sources.tabular.vector_reader._MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("unlearn_core.data.sources.tabular.vector_reader._BLOCK_BYTES", 1000)
    np.savez_compressed(tmp_path / "small.npz", **arrays)
    streamed = read_catalog(tmp_path / "small.npz").train.shards[0]
    assert isinstance(streamed.gathered.values, np.memmap)
    assert (
        streamed.compute_digest()
        == pickle.loads(pickle.dumps(streamed)).compute_digest()
        == in_memory.compute_digest()
    )


@pytest.mark.parametrize("hidden", [-1, None])
@pytest.mark.parametrize("has_validation", [True, False])
def test_hidden_test_labels_are_not_a_class(parquet, arrays, hidden, has_validation):
    splits = ["train"] * 400 + ["validation" if has_validation else "train"] * 100 + ["test"] * 100
    file = parquet(label=[*arrays["train_y"][:500].tolist(), *[hidden] * 100], split=splits)
    catalog = read_catalog(file)
    assert catalog.classes == list("012345") and len(catalog.train) + len(catalog.test) == 500
    assert (sorted(catalog.test.rows) == list(range(400, 500))) == has_validation
    assert "are hidden" in open_source(resolve_location(file)).warnings[0]


def test_minus_one_is_a_class_only_for_signed_labels(opened, arrays):
    hidden = opened(test_y=np.full(240, -1), val_x=arrays["test_x"][:50], val_y=arrays["test_y"][:50])
    assert (len(hidden.classes), len(hidden.train), len(hidden.test)) == (6, 600, 50)
    partly_labelled = opened(classes=None, train_y=np.where(np.arange(600) < 30, -1, arrays["train_y"]))
    assert (partly_labelled.classes, len(partly_labelled.train)) == (list("012345"), 570)
    signs = {name: arrays[name] % 2 * 2 - 1 for name in ("train_y", "test_y")}
    assert opened(classes=None, **signs).classes == ["-1", "1"]


def test_single_element_label_lists_are_accepted(parquet, arrays):
    assert read_catalog(parquet(label=[[label] for label in arrays["train_y"]])).classes == list("012345")
    with pytest.raises(InputError, match="label must hold one value in each row"):
        read_catalog(parquet(label=[[label, 0] for label in arrays["train_y"]]))


@pytest.mark.parametrize("form", ["npz", "compressed", "parquet"])
def test_corrupt_file_is_read_or_raises_input_error(arrays, tmp_path, form):
    path, small = tmp_path / "f.npz", {"train_x": arrays["train_x"][:30, :2], "train_y": np.arange(30) % 2}
    if form == "parquet":
        pq.write_table(pa.table({"vector": list(small["train_x"]), "label": small["train_y"]}), path)
    else:
        (np.savez if form == "npz" else np.savez_compressed)(path, **small)
    original_bytes, digest, rejected_count = (
        path.read_bytes(),
        read_catalog(path).train.shards[0].compute_digest(),
        0,
    )
    for offset in range(0, len(original_bytes), 3):
        for content in (
            original_bytes[:offset],
            original_bytes[:offset] + bytes([original_bytes[offset] ^ 0x55]) + original_bytes[offset + 1 :],
        ):
            path.write_bytes(content)
            try:
                actual_digest = read_catalog(path).train.shards[0].compute_digest()
                assert actual_digest == digest or form == "parquet", "a zip file has checksums"
            except InputError:
                rejected_count += 1
    assert rejected_count > len(original_bytes) / 3


def test_label_matrix_assigns_requested_tags_to_positive_rows(tmp_path):
    np.savez(tmp_path / "f.npz", x=np.eye(4), y=[[1, 1, 0], [1, 0, 1], [0, 0, 0], [0, 0, 1]])
    source = open_source(resolve_location(tmp_path / "f.npz"), ReadOptions(classes=["a", "b", "c"], tags=[2]))
    assert [source.labels[label] for label in source.train.labels] == ["0", "2", "1", "2"]
    with pytest.raises(InputError, match="invalid_shape"):
        open_source(resolve_location(tmp_path / "f.npz"), ReadOptions(classes=["a", "b", "c"]))
