"""Data sets in the layouts in which they are downloaded."""

import bz2
import gzip
import lzma
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestration
from orchestration.store.records import Store
from tests.data.test_image_tables import (
    build_grey_records,
    encode_grey_image,
    get_label_names,
    read_grey_levels,
    read_source,
)
from tests.support.image_tables import (
    ImageRecord,
    encode_array,
    write_arrow_directory,
    write_image_arrays,
    write_image_directory,
    write_kaggle_directory,
    write_labelled_splits,
    write_parquet_parts,
    write_path_table,
    write_records,
    write_tar,
    write_tar_shards,
)
from unlearn_core.data.content import compute_content_digests
from unlearn_core.data.ids.sample_lists import ROW_COLUMN, SampleList
from unlearn_core.data.io.brace_patterns import split_brace_pattern
from unlearn_core.data.io.containers import scan_in_process
from unlearn_core.data.sources import ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog
from unlearn_core.deletion.request_data import build_name_index
from unlearn_core.errors import InputError

THREE_SPLITS = ("train", "train", "valid", "test")


def raises_code(code):
    return pytest.raises(InputError, check=lambda error: error.code == code)


def write_flat_images(directory, names):
    for level, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_grey_image(level))


def test_same_images_give_same_features_in_every_layout(tmp_path):
    generator = np.random.default_rng(0)
    rows = [
        ImageRecord(
            f"k{row:02}",
            encode_array(generator.integers(0, 256, (18, 24, 3), np.uint8)),
            "ab"[row % 2],
            "train" if row < 24 else "test",
        )
        for row in range(32)
    ]

    def extract_features(name, key, write, records=rows):
        sweep = {
            "name": name,
            "data": {key: str(write(tmp_path / name, records))},
            "model": {"backbone": "small-cnn", "frozen": True, "image_size": 16},
            "forget": [{"classes": ["a"]}],
            "methods": ["mask-logits"],
        }
        caches = orchestration.features(sweep, store=tmp_path / f"{name}-store", executor="in-process")
        store, features, labels = Store(tmp_path / f"{name}-store"), [], []
        for cache in caches["caches"]:
            split_key = f"split/{cache['digest']}"
            x = torch.cat([store.load_tensors(shard)["x"] for shard in store.require(split_key)["shards"]])
            order = (y := store.load_tensors(split_key)["y"]).argsort(stable=True)
            features.append(x[order])
            labels.append(y[order])
        return torch.cat(features).float(), torch.cat(labels)

    expected, expected_labels = extract_features("folder", "folder", write_image_directory)
    tolerance = 2e-3 * expected.abs().max()
    layouts = {
        "jsonl": ("folder", write_labelled_splits),
        "one-hot": ("table", partial(write_labelled_splits, name="_classes.csv")),
        "stems": ("folder", write_kaggle_directory),
        "csv": ("table", write_path_table),
        "parquet": ("table", write_parquet_parts),
        "arrow": ("table", write_arrow_directory),
        "npz": ("table", write_image_arrays),
        "pattern": (
            "webdataset",
            lambda *args: write_tar_shards(*args, 12) / "{train-{0000..0001},test-0000}.tar",
        ),
    }
    for name, (key, write) in layouts.items():
        features, labels = extract_features(name, key, write)
        assert labels.equal(expected_labels) and (features - expected).abs().max() <= tolerance, name
    swapped = [
        rows[0]._replace(content=rows[2].content),
        rows[1],
        rows[2]._replace(content=rows[0].content),
        *rows[3:],
    ]
    assert (
        extract_features("swapped", "folder", write_image_directory, swapped)[0] - expected
    ).abs().max() > tolerance


@pytest.mark.parametrize("write", [write_image_arrays, write_arrow_directory, write_labelled_splits])
def test_content_digests_do_not_depend_on_layout(write, tmp_path):
    rows = build_grey_records()
    tables = [
        read_source(writer(tmp_path / str(index), rows)).train
        for index, writer in enumerate((write_image_directory, write))
    ]
    expected, actual = (set(compute_content_digests(table.reader, table.rows).tolist()) for table in tables)
    assert actual == expected and len(expected) == 8


@pytest.mark.parametrize("write", [write_image_directory, write_labelled_splits, write_image_arrays])
def test_validation_split_is_held_out_beside_test_split(write, tmp_path):
    source = read_source(write(tmp_path / "data", build_grey_records(8, THREE_SPLITS)))
    assert (sorted(read_grey_levels(source.train)), sorted(read_grey_levels(source.test))) == (
        [0, 1, 4, 5],
        [2, 3, 6, 7],
    )
    assert "together are its test part" in source.warnings[0]


@pytest.mark.parametrize(
    ("write", "entries"),
    [
        (write_image_directory, ["train/0/k0.png", "valid/0/k2.png", "test/1/k3.png"]),
        (write_labelled_splits, ["k0.png", "valid/k2.png", "test/k3.png"]),
    ],
)
def test_list_names_rows_of_every_split(write, entries, tmp_path):
    source = read_source(write(tmp_path / "data", build_grey_records(8, THREE_SPLITS)))
    (tmp_path / "ids.csv").write_text("\n".join(["id", *entries]))
    index = build_name_index(source)
    train_mask, test_mask = index.get_masks(
        "id", index.match_list(SampleList.read(tmp_path / "ids.csv")).matched
    )
    assert read_grey_levels(source.train.select(train_mask)) == [0]
    assert sorted(read_grey_levels(source.test.select(test_mask))) == [2, 3]


def test_link_to_held_out_directory_is_read_once(tmp_path):
    write_image_directory(tmp_path, build_grey_records(4, ("train", "val")))
    (tmp_path / "test").symlink_to("val")
    assert read_grey_levels(read_source(tmp_path).test) == [1, 3]


def test_one_labels_file_takes_splits_from_directories(tmp_path, monkeypatch):
    write_flat_images(tmp_path / "data", ["train/a.png", "test/a.png"])
    (tmp_path / "data/metadata.csv").write_text("file_name,label\ntrain/a.png,x\ntest/a.png,x")
    monkeypatch.chdir(tmp_path / "data")
    for path in (Path(), Path("../data/train/..")):
        source = read_source(path)
        assert (source.train.ids.tolist(), source.test.ids.tolist()) == (["a.png"], ["test/a.png"])


def test_labels_file_column_can_be_group(tmp_path):
    rows = [
        row._replace(group=f"u{index // 2}") for index, row in enumerate(build_grey_records(4, ("train",)))
    ]
    source = read_source(write_labelled_splits(tmp_path, rows), group="user")
    assert source.train.groups.tolist() == ["u0", "u0", "u1", "u1"]


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("_classes.csv", "filename,A,B\na.png,1,0\nb.png,0,1\nc.png,1,1", "not_one_hot"),
        ("_classes.csv", "filename,A,B\na.png,1,0\nb.png,0,1\nc.png,0,0", "not_one_hot"),
        ("_classes.csv", "filename,A,A\na.png,1,0\nb.png,0,1\nc.png,0,1", "repeated_column"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": ["x", "y"]}', "invalid_column_type"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": "x", "label": "y"}', "invalid_json"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": "x"}\n{"file_name": "b.p', "invalid_json"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": "x"}\n{"file_name": "b.png"}', "missing_value"),
        ("metadata.csv", "file_name,label\na.png,x\nb\0.png,y", "invalid_value"),
        ("answers.csv", "picture,kind\na,x\nb,y", "missing_column"),
    ],
)
def test_invalid_labels_file_is_rejected(name, text, code, tmp_path):
    write_flat_images(tmp_path, ["a.png", "b.png", "c.png"])
    (tmp_path / name).write_text(text)
    with raises_code(code):
        build_catalog(read_source(tmp_path))


def test_one_hot_columns_may_differ_between_splits(tmp_path):
    write_flat_images(tmp_path, ["train/a.png", "train/b.png", "test/a.png", "train/unlisted.png"])
    (tmp_path / "train/_classes.csv").write_text("filename, Cat, Dog, Owl\na.png, 0, 1, 0\nb.png, 1, 0, 0")
    (tmp_path / "test/_classes.csv").write_text("filename, Dog, Cat\na.png, 0.0e+00, TRUE")
    source = read_source(tmp_path)
    assert (get_label_names(source, source.train), get_label_names(source, source.test)) == (
        ["Dog", "Cat"],
        ["Cat"],
    )
    assert "one-hot columns 'Cat', 'Dog'" in source.warnings[0] and source.warnings[1].startswith(
        "1 images in"
    )


def test_unrelated_table_is_not_labels_file(tmp_path):
    write_flat_images(tmp_path, ["a.png", "b.png"])
    (tmp_path / "tickets.csv").write_text("ticket,date\n17,today")
    assert read_source(tmp_path).train.ids.tolist() == ["a.png", "b.png"]


def test_class_directories_win_unless_column_is_named(tmp_path):
    write_flat_images(tmp_path, ["cat/a.png", "dog/b.png"])
    (tmp_path / "metadata.csv").write_text("file_name,age,user\ncat/a.png,old,u1\ndog/b.png,young,u2")
    source = read_source(tmp_path)
    assert source.labels == ["cat", "dog"] and "--column label=NAME" in source.warnings[0]
    assert read_source(tmp_path, label="age").labels == ["old", "young"]
    grouped = read_source(tmp_path, group="user")
    assert (grouped.labels, grouped.train.groups.tolist()) == (["cat", "dog"], ["u1", "u2"])
    assert grouped.train.ids.tolist() == source.train.ids.tolist()


def test_images_are_found_by_stem(tmp_path):
    write_flat_images(tmp_path, ["images_part_1/1.2.jpg", "images_part_2/b.PNG"])
    (tmp_path / "images_part_1/b.xml").touch()
    (table := tmp_path / "metadata.csv").write_text("image_id,dx\nb,x\n1.2,y")
    for path in (table, tmp_path):
        source = read_source(path, image="image_id", label="dx")
        assert (source.train.ids.tolist(), read_grey_levels(source.train)) == (["b", "1.2"], [1, 0])
    with pytest.raises(InputError, match=r"nearest is 'image_id'.*--column image=NAME.*data\.columns\.image"):
        read_source(tmp_path)
    with pytest.raises(InputError, match="--column label=NAME"):
        build_catalog(read_source(tmp_path, image="image_id"))
    write_flat_images(tmp_path, ["masks/b.png"])
    with raises_code("ambiguous_stem"):
        read_source(table, image="image_id", label="dx")


def test_competition_tables_use_images_of_own_split(tmp_path):
    write_flat_images(tmp_path, ["test/0.png", "test/1.png", "train/0.png", "train/1.png"])
    write_records(tmp_path / "train.csv", [{"id": 0, "label": "a"}, {"id": 1, "label": "b"}])
    write_records(tmp_path / "test.csv", [{"id": 0}, {"id": 1}])
    write_records(tmp_path / "sample_submission.csv", [{"id": 0, "label": "a"}, {"id": 1, "label": "a"}])
    for path in (tmp_path, tmp_path / "train.csv"):
        source = read_source(path, image="id")
        assert (read_grey_levels(source.train), source.test) == ([2, 3], None)
    shutil.copy(tmp_path / "train.csv", tmp_path / "corrected.csv")
    with raises_code("ambiguous_labels_file"):
        read_source(tmp_path, image="id")


def test_erased_training_image_does_not_resolve_to_test_image(tmp_path):
    write_flat_images(tmp_path, ["test_images/1.png", "train_images/0.png", "train_images/2.png"])
    write_records(tmp_path / "train.csv", [{"id": row, "label": "aab"[row]} for row in range(3)])
    train = read_source(tmp_path, image="id").train
    assert not any("test_images" in train.reader.describe_location(row) for row in train.rows.tolist())


def test_split_column_means_the_same_for_table_and_directory(tmp_path):
    write_flat_images(tmp_path, names := [f"images/{row}.png" for row in range(8)])
    records = [
        {"path": name, "label": "ab"[row % 2], "split": THREE_SPLITS[row // 2]}
        for row, name in enumerate(names)
    ]
    write_records(tmp_path / "labels.csv", records)
    sources = map(read_source, (tmp_path, tmp_path / "labels.csv"))
    assert [(len(source.train), len(source.test)) for source in sources] == [(6, 2), (6, 2)]


def test_arrow_directory_gives_class_names_and_ignores_cache_files(tmp_path):
    write_arrow_directory(tmp_path, build_grey_records(200), classes=["even", "odd"])
    shutil.copy(part := tmp_path / "train/data-00000-of-00001.arrow", tmp_path / "train/cache-1f.arrow")
    source = read_source(tmp_path)
    assert source.labels == ["even", "odd"] and len(source.train) + len(source.test) == 200
    part.write_bytes(part.read_bytes()[:-8])
    with raises_code("damaged_file"):
        read_source(tmp_path)


def test_arrow_rows_are_read_across_row_groups(tmp_path):
    rows = [ImageRecord(f"k{row}", encode_grey_image(row % 251, 1), row % 2, "train") for row in range(600)]
    samples = read_source(write_arrow_directory(tmp_path, rows)).train
    assert read_grey_levels(samples.select(np.array([599, 255, 256, 3]))) == [97, 4, 5, 3]


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images,
        lambda images: images[..., 0],
        lambda images: images.transpose(0, 3, 1, 2),
        lambda images: images / 255,
        lambda images: images.astype(np.int64),
    ],
)
def test_image_arrays_are_read_in_any_usual_form(convert, tmp_path):
    images = np.array([0, 100, 255], np.uint8)[:, None, None, None] * np.ones((6, 6, 3), np.uint8)
    np.savez(tmp_path / "a.npz", x_train=convert(images), y_train=np.eye(3)[[2, 0, 1]])
    source = read_source(tmp_path / "a.npz")
    assert (read_grey_levels(source.train), get_label_names(source, source.train)) == (
        [0, 100, 255],
        ["2", "0", "1"],
    )


@pytest.mark.parametrize(
    ("images", "labels", "code"),
    [
        (np.full((2, 6, 6, 3), -1.5), [0, 1], "unknown_levels"),
        (np.zeros((2, 6, 6, 6), np.uint8), [0, 1], "invalid_shape"),
        (np.zeros((2, 3, 6, 3), np.uint8), [0, 1], "invalid_shape"),
        (np.zeros((2, 6, 6), np.uint8), [[1, 1], [0, 1]], "invalid_shape"),
        (np.zeros((2, 6, 6), np.uint8), [0, 1, 1], "invalid_shape"),
    ],
)
def test_ambiguous_image_arrays_are_rejected(images, labels, code, tmp_path):
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    with raises_code(code):
        read_source(tmp_path / "a.npz")


def test_npy_list_holds_row_numbers(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.array([[7], [0], [7]], np.uint16))
    assert (list(SampleList.read(path).lines), SampleList.read(path).column) == (["7", "0"], ROW_COLUMN)
    for values in ([True, False], [0, 1, 1, 0], [3, -1]):
        np.save(path, values)
        with raises_code("invalid_row_numbers"):
            SampleList.read(path)


def test_heic_image_is_rejected_by_format_name(tmp_path):
    (tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(InputError, match="its format is HEIC"):
        read_grey_levels(read_source(tmp_path).train)


@given(st.integers(0, 120), st.integers(0, 15), st.sampled_from([1, 3, 6]))
def test_brace_range_keeps_width(first, count, width):
    numbers = [f"{number:0{width}}" for number in range(first, first + count + 1)]
    pattern = f"s3://b/{{a,b/c}}-{{{numbers[0]}..{numbers[-1]}}}.tar"
    assert split_brace_pattern(pattern) == (
        "s3://b",
        tuple(f"{stem}-{number}.tar" for stem in ("a", "b/c") for number in numbers),
    )


def test_brace_pattern_selects_shards(tmp_path):
    write_tar_shards(tmp_path, build_grey_records(8, ("train",)), 2)
    assert read_grey_levels(read_source(tmp_path / "train-{0002..0003}.tar").train) == [4, 5, 6, 7]
    with raises_code("missing_part"):
        read_source(tmp_path / "train-{0002..0004}.tar")


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, bytes])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "shard"])
def test_compression_is_detected_by_content(compress, name, tmp_path):
    members = [("__meta__/cover.png", encode_grey_image(1)), ("__meta__/info.json", b'{"id": [1, 2]}')]
    members += [
        ("a.png", encode_grey_image(9)),
        ("a.cls", b"0"),
        ("b.png", encode_grey_image(8)),
        ("b.cls", b"1"),
    ]
    (tmp_path / name).write_bytes(content := compress(write_tar(tmp_path / "plain", members).read_bytes()))
    samples = read_source(tmp_path / name).train
    assert read_grey_levels(samples.select(np.array([1, 0]))) == [8, 9]
    (tmp_path / "cut.tar").write_bytes(content[: min(len(content) // 2, 1600)])
    with raises_code("damaged_file"):
        read_source(tmp_path / "cut.tar")


def test_img2dataset_directory_is_read_as_shards(tmp_path):
    write_tar(tmp_path / "00000.tar", [("000.jpg", encode_grey_image(5)), ("000.json", b'{"label": "cat"}')])
    pq.write_table(pa.table({"key": ["000", "001"], "label": ["cat", "dog"]}), tmp_path / "00000.parquet")
    (tmp_path / "00000_stats.json").write_text("{}")
    assert read_source(tmp_path).labels == ["cat"]
    write_flat_images(tmp_path, ["00000/000.jpg"])
    (tmp_path / "00000.tar").unlink()
    with raises_code("unsupported_format"):
        read_source(tmp_path)


@pytest.mark.parametrize(
    ("model_classes", "expected"),
    [
        ((), ["cat", "dog"]),
        (("dog", "cat"), ["cat", "dog"]),
        (("cat", "hound"), ["cat", "hound"]),
        (("0", "1"), ["0", "1"]),
        (("hound", "cat"), ["cat", "dog"]),
    ],
)
def test_classnames_file_names_labels(model_classes, expected, tmp_path):
    write_tar_shards(tmp_path / "test", build_grey_records(2, ("test",)))
    (tmp_path / "classnames.txt").write_text("cat\r\ndog\r\n\r\n")
    for path in (tmp_path, tmp_path / "test"):
        source = read_source(path, model_classes)
        assert get_label_names(source, source.test) == expected


@pytest.mark.parametrize("write", [write_tar_shards, write_parquet_parts])
@pytest.mark.parametrize("hidden_count", [6, 3, 0])
def test_test_split_is_scanned_only_if_it_has_labels(write, hidden_count, tmp_path):
    rows = build_grey_records(18, ("train", "validation", "test"))
    hidden_keys = [row.key for row in rows if row.split == "test"][:hidden_count]
    write(tmp_path, [row._replace(label=-1) if row.key in hidden_keys else row for row in rows], 3)
    scanned_splits = set()

    def scan_files(container, filesystem, names):
        scanned_splits.update(name.partition("-")[0] for name in names)
        return scan_in_process(container, filesystem, names)

    source = open_source(resolve_location(tmp_path), ReadOptions(scan=scan_files))
    is_hidden = hidden_count == 6
    assert ("test" not in scanned_splits) == is_hidden == any("hidden" in text for text in source.warnings)
    assert read_grey_levels(source.test)[-1] == (16 if is_hidden else 17)
