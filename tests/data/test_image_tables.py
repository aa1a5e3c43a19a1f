"""Images in tables, Parquet parts and tar shards: what is read from them, and what is refused."""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.image_tables import (
    ImageRecord,
    encode_array,
    write_parquet_parts,
    write_path_table,
    write_tar,
    write_tar_shards,
)
from unlearn_core.data.columns import ColumnNames, parse_labels
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.encoded_images import StreamingImageArray
from unlearn_core.data.io.filesystem import ImageFiles
from unlearn_core.data.sources import ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog
from unlearn_core.data.sources.tabular.labels import resolve_label_names
from unlearn_core.errors import InputError

PIXELS = ImagePreprocessing(size=8)


def encode_grey_image(level, side=4):
    return encode_array(np.full((side, side, 3), level, np.uint8))


def build_grey_records(count=12, splits=("train", "train", "test")):
    return [
        ImageRecord(f"k{row}", encode_grey_image(row), row % 2, splits[row % len(splits)])
        for row in range(count)
    ]


def read_source(path, classes=(), **columns):
    return open_source(resolve_location(path), ReadOptions(ColumnNames(**columns), classes))


def read_grey_levels(listing):
    inputs = listing.reader.load_inputs(listing.rows, PIXELS)
    return inputs.index_select(0, torch.arange(len(listing)))[:, 0, 0, 0].tolist()


def get_label_names(source, listing):
    return [source.labels[label] for label in listing.labels]


def test_tar_members_are_grouped_by_key(tmp_path):
    members = [
        ("./b.json", b'{"label": 1.0, "person": "007", "box": [1, 2]}'),
        ("README.md", b"notes"),
        ("._a.JPEG", b"what macOS adds"),
        ("a.JPEG", encode_grey_image(10)),
        ("./b.JPEG", encode_grey_image(20)),
        ("a.json", b'\xef\xbb\xbf{"label": [0], "person": 7}'),
    ]
    source = read_source(write_tar(tmp_path / "all.tar", members), group="person")
    listing = source.train
    assert (listing.ids.tolist(), read_grey_levels(listing), get_label_names(source, listing)) == (
        ["a", "b"],
        [10, 20],
        ["0", "1"],
    )
    assert (
        listing.groups.tolist() == ["7", "007"] and "'007' and '7', which count as two" in source.warnings[0]
    )
    assert not source.marks_parts and set(listing.other_columns) == {"box"}


def test_tar_hard_link_is_read_as_copy(tmp_path):
    with tarfile.open(write_tar(tmp_path / "a.tar", [("a.png", encode_grey_image(9))]), "a") as archive:
        link = tarfile.TarInfo("b.png")
        link.type, link.linkname = tarfile.LNKTYPE, "a.png"
        archive.addfile(link)
    assert read_grey_levels(read_source(tmp_path / "a.tar").train) == [9, 9]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (
            [("a.png", encode_grey_image(1)), ("a.seg.png", encode_grey_image(2))],
            "has the images png and seg.png",
        ),
        ([("a.cls", b"1")], "a in x.tar has no image"),
        ([("a.png", encode_grey_image(1)), ("a.png", encode_grey_image(2))], "holds a.png twice"),
        ([("a.png", encode_grey_image(1)), ("a.json", b"{")], "a.json in x.tar is not JSON"),
        ([("a.png", encode_grey_image(1)), ("a.json", b'{"label": [1, 2]}')], "invalid_column_type"),
        (
            [("a.png", encode_grey_image(1)), ("a.cls", b"1"), ("b.png", encode_grey_image(2))],
            "b in .*x.tar has no cls",
        ),
        ([("a.png", encode_grey_image(1))], "needs labels: a .cls file"),
    ],
)
def test_ambiguous_shard_is_rejected(members, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        build_catalog(read_source(write_tar(tmp_path / "x.tar", members)))


@pytest.mark.parametrize("damage", ["cut between two samples", "a bad header", "two archives joined"])
def test_corrupt_shard_is_rejected(damage, tmp_path):
    path = write_tar(tmp_path / "x.tar", [("a.png", encode_grey_image(1)), ("b.png", encode_grey_image(2))])
    original_bytes = path.read_bytes()
    damaged = {
        "c": original_bytes[:1024],
        "a": original_bytes[:1030] + b"!" + original_bytes[1031:],
        "t": original_bytes + original_bytes,
    }
    path.write_bytes(damaged[damage[0]])
    with pytest.raises(InputError, match="damaged_file"):
        read_source(path)


def test_duplicate_keys_are_prefixed_with_shard_name(tmp_path):
    rows = [
        row._replace(key=f"{index // 3}")
        for index, row in enumerate(build_grey_records(6, ("train", "val", "test")))
    ]
    source = read_source(write_tar_shards(tmp_path, rows))
    assert source.test.ids.tolist() == ["test-0000.tar/0", "test-0000.tar/1"] and source.one_id_space
    assert len(source.train) == 4 and "validation split counts as training data" in source.warnings[-1]


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        (["imagenet1k-train-0000", "imagenet1k-validation-00"], [0]),
        (["val/shard0", "train/shard0"], [1]),
        (["data/Training_1", "data/TEST_1"], [0]),
        (["pretrained-0", "contest-0"], [1, 0]),
        (["train-0", "extra-0"], "the name of extra-0.tar does not say"),
        (["train-0", "train-val-0"], "the name of train-val-0.tar does not say"),
        (["small/train-0", "large/train-0"], "several data sets, in 'large', 'small'"),
    ],
)
def test_file_names_determine_split(names, outcome, tmp_path):
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_tar(tmp_path / f"{name}.tar", [(f"{index}.png", encode_grey_image(index))])
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            read_source(tmp_path)
    else:
        assert read_grey_levels(read_source(tmp_path).train) == outcome


def test_archive_beside_extracted_directories_is_ignored(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split / "cat").mkdir(parents=True)
        (tmp_path / split / "cat" / "1.png").write_bytes(encode_grey_image(1))
    write_tar(tmp_path / "train.tar", [("2.png", encode_grey_image(2))])
    assert read_source(tmp_path).train.ids.tolist() == ["cat/1.png"]


def test_hugging_face_parts_give_class_names_and_skip_hidden_labels(tmp_path):
    rows = [
        row._replace(label=-1) if row.split == "test" else row
        for row in build_grey_records(9, ("train", "validation", "test"))
    ]
    source = read_source(write_parquet_parts(tmp_path / "data", rows, classes=["zebra", "ant"]).parent)
    assert (get_label_names(source, source.train), source.test.ids.tolist()) == (
        ["zebra", "ant", "zebra"],
        ["k1.png", "k4.png", "k7.png"],
    )
    assert read_grey_levels(source.test) == [1, 4, 7]


def test_inconsistent_or_missing_parts_are_rejected(tmp_path):
    write_parquet_parts(tmp_path, build_grey_records(splits=("train",)), classes=["a", "b"])
    (tmp_path / "train-0000.parquet").rename(tmp_path / "train-00000-of-00003.parquet")
    with pytest.raises(InputError, match="2 of 3 numbered files are missing: train-00001-of-00003, "):
        read_source(tmp_path)
    (tmp_path / "train-00000-of-00003.parquet").rename(tmp_path / "train-0000.parquet")
    write_parquet_parts(tmp_path, build_grey_records(splits=("test",)), classes=["b", "a"])
    with pytest.raises(InputError, match="list different classes for label"):
        read_source(tmp_path)
    write_parquet_parts(
        tmp_path,
        [row._replace(group="ann") for row in build_grey_records(splits=("test",))],
        classes=["a", "b"],
    )
    with pytest.raises(InputError, match=r"test-0000\.parquet has the column group"):
        read_source(tmp_path)


def test_labels_map_to_model_classes_only_if_unambiguous(tmp_path):
    numbered = write_tar_shards(tmp_path / "numbered", build_grey_records())
    assert read_source(numbered, ["zebra", "ant", "bee"]).labels == ["zebra", "ant"]
    assert read_source(numbered, ["1", "0"]).labels == read_source(numbered, ["one"]).labels == ["0", "1"]
    named = write_parquet_parts(tmp_path / "named", build_grey_records(), classes=["Ant", "zebra"])
    assert read_source(named, ["zebra", "ant"]).labels == ["ant", "zebra"]
    assert read_source(named, ["cat", "dog"]).labels == ["Ant", "zebra"]


def test_partial_name_match_does_not_remap_labels():
    def resolve_labels(labels, classes):
        return resolve_label_names(labels, True, True, classes, [])

    few, many = [f"kind {chr(97 + n)}x" for n in range(20)], [f"kind {n}x" for n in range(1000)]
    assert resolve_labels([*few[:19], "monkey"], few)[19] == "monkey"
    assert resolve_labels([*many[:999], "respelt"], many) == many
    assert resolve_labels([many[1], many[0], *many[2:999], "respelt"], many)[:2] == [many[1], many[0]]


@pytest.mark.parametrize(
    "mark", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"]
)
def test_table_formats_with_deleted_rows_are_rejected(tmp_path, mark):
    write_parquet_parts(tmp_path, build_grey_records())
    (tmp_path / mark).parent.mkdir()
    (tmp_path / mark).write_text("{}")
    with pytest.raises(InputError, match="transactional_table"):
        read_source(tmp_path)


def test_shards_are_not_silently_dropped_or_merged(tmp_path):
    for split in ("train", "test"):
        write_tar_shards(
            tmp_path / f"split={split}",
            [ImageRecord(f"{split}{n}", encode_grey_image(n), n % 2, "part") for n in range(4)],
        )
    source = read_source(tmp_path)
    assert (len(source.train), len(source.test)) == (4, 4)
    (tmp_path / "more.tar.lz4").write_bytes(b"")
    with pytest.raises(InputError, match="decompress"):
        read_source(tmp_path)


def test_request_uses_stored_label_column(tmp_path):
    members = [("a.png", encode_grey_image(1)), ("a.cls", b"cat"), ("a.json", b'{"label": "dog"}')]
    shard = write_tar(tmp_path / "0.tar", members)
    for stored_columns, label in (({}, "cat"), ({"label": "label"}, "dog"), ({"label": "absent"}, "cat")):
        assert open_source(
            resolve_location(shard), ReadOptions(ColumnNames.from_overrides(stored_columns, {}))
        ).labels == [label]


def test_hive_partitions_are_columns(tmp_path):
    for split, label, value in (("train", "a%20b", 1.0), ("train", "c", 2.0), ("test", "c", 3.0)):
        (directory := tmp_path / f"split={split}" / f"label={label}").mkdir(parents=True)
        pq.write_table(pa.table({"embedding": [[value, 0.0]]}), directory / "part-0.snappy.parquet")
    (tmp_path / "_SUCCESS").touch()
    source = read_source(tmp_path)
    assert get_label_names(source, source.train) == ["a b", "c"]
    assert source.test.reader.gather_rows(source.test.rows).tolist() == [[3, 0]]


def test_table_with_vectors_and_paths_reads_requested_column(tmp_path):
    table = pq.read_table(path := write_path_table(tmp_path, build_grey_records(), "labels.parquet"))
    pq.write_table(table.append_column("embedding", pa.array([[0.5, 1.0]] * 12)), path)
    assert read_source(path).width == 2
    assert (
        read_source(path, image="image").width
        is open_source(resolve_location(path), ReadOptions(input_kind="images")).width
        is None
    )


def test_spreadsheet_csv_is_parsed(tmp_path):
    path = write_path_table(tmp_path, build_grey_records(3))
    lines = [
        "Export;;",
        "File_Name;Label;Patient",
        r".\images\k2.png;10,0;007",
        ";;",
        f"{tmp_path}/images/k0.png;9;008",
    ]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    source = read_source(path, group="patient")
    assert (read_grey_levels(source.train), source.labels, source.train.groups.tolist()) == (
        [2, 0],
        ["9", "10"],
        ["007", "008"],
    )
    path.write_text("file_name\nimages/k2.png\n")
    assert list(SampleList.read(path).lines) == source.train.ids[:1].tolist()


def test_paths_match_under_unicode_normalisation(tmp_path):
    path = write_path_table(
        tmp_path,
        [
            ImageRecord("caf\u00e9", encode_grey_image(1), 0, "train"),
            ImageRecord("the\u0301", encode_grey_image(2), 1, "train"),
        ],
    )
    path.write_text("image\nimages/cafe\u0301.png\nimages/th\u00e9.png\n", encoding="utf-8")
    assert read_grey_levels(read_source(path).train) == [1, 2]


@pytest.mark.parametrize("variant", ["Ann", "ann\0", "2500.0", "2\u00a0500"])
def test_group_spelling_variants_warn(variant, tmp_path):
    rows = [
        row._replace(group=group)
        for row, group in zip(build_grey_records(3), ("ann", "2500", variant), strict=True)
    ]
    (warning,) = read_source(write_path_table(tmp_path, rows)).warnings
    assert repr(variant) in warning and "count as two" in warning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("photo,label\nimages/k0.png,a", "--column image=NAME"),
        ("path,filename,label\nimages/k0.png,k0.png,a", "--column image=NAME"),
        ("image,label\nk99,a", "none of the images in its column image exists"),
        ("image,label\nimages/k0.png,a\n./images/k0.png,b", "line 2 and line 3 both name"),
        ("image,label\nimages/k0.png,1\nimages/k1.png,NA", "line 3 has no label"),
        ("image,label,group\nimages/k0.png,a,ann\nimages/k1.png,a,", "line 3 has no group"),
        ("image,label,split\nimages/k0.png,a,0", "line 2 has an unknown split '0'"),
        ("image,label,label\nimages/k0.png,a,b", "two columns are named label"),
        ("image,label\ns3://bucket/k0.png,a", "unsupported_location"),
    ],
)
def test_ambiguous_csv_is_rejected(text, cause, tmp_path):
    (path := write_path_table(tmp_path, build_grey_records(3))).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_source(path)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from(["{}", "{}.0", "{},00"]))
def test_integer_labels_parse_from_any_format(numbers, form):
    assert parse_labels([form.format(value) for value in numbers]) == numbers
    assert parse_labels(["007", *map(str, numbers)]) == ["007", *map(str, numbers)]


@given(
    st.sampled_from([write_tar_shards, write_parquet_parts]),
    st.integers(1, 9),
    st.lists(st.integers(0, 11), min_size=1),
)
def test_rows_are_returned_in_requested_order(write, rows_per_file, indices):
    with tempfile.TemporaryDirectory() as directory:
        listing = read_source(
            write(Path(directory), build_grey_records(splits=("train",)), rows_per_file)
        ).train.select(np.array(indices))
        assert read_grey_levels(listing) == indices
        assert [level for shard in listing.shards for level in shard.read(PIXELS)[0][:, 0, 0, 0]] == indices


@pytest.mark.parametrize("sides", [(4, 4, 4), (4, 4, 6), (12, 4, 4), (4, 4, 12)])
def test_prefetched_decoding_matches_shard(sides, tmp_path):
    rows = [ImageRecord(str(row), encode_grey_image(row, side), 0, "train") for row, side in enumerate(sides)]
    (shard,) = read_source(write_tar_shards(tmp_path, rows)).train.shards
    expected, digest = shard.read(PIXELS)
    decoding = StreamingImageArray(shard, PIXELS, ahead=True)
    assert decoding.shape == expected.shape and expected.shape[1] == (4 if set(sides) == {4} else 8)
    np.testing.assert_array_equal(
        torch.cat([decoding.index_select(0, torch.tensor([row])) for row in range(3)]), expected
    )
    assert decoding.compute_digest() == digest == shard.compute_digest()


def test_json_id_overrides_key_with_warning(tmp_path):
    path = write_tar(
        tmp_path / "x.tar",
        [
            ("0.png", encode_grey_image(1)),
            ("0.json", json.dumps({"id": 5, "label": "cat"}).encode()),
            ("0.cls", b"3\n"),
        ],
    )
    source = read_source(path)
    assert (source.train.ids.tolist(), source.labels) == (["5"], ["3"]) and "not its key" in source.warnings[
        0
    ]
    named = read_source(path, label="label", id="__key__")
    assert (named.train.ids.tolist(), named.labels) == (["0"], ["cat"])


@pytest.mark.parametrize(("max_pixels", "reread_count"), [(10**6, 0), (0, 6), (4 * 4 + 1, 4)])
def test_decoded_images_are_cached_up_to_limit(tmp_path, monkeypatch, max_pixels, reread_count):
    rows = [
        ImageRecord(f"k{row}", encode_grey_image(row, side=4 + 8 * (row == 5)), row % 2, "train")
        for row in range(6)
    ]
    listing = read_source(write_path_table(tmp_path, rows)).train
    images, reads, load = listing.reader.select_rows(listing.rows), [], ImageFiles._load_file
    batches = [torch.tensor(indices) for indices in ([0, 1], [5, 2, 3, 4], [1, 5, 0], [4, 3, 2])]
    expected = [images.select_rows(batch.numpy()).read(PIXELS)[0] for batch in batches]
    monkeypatch.setattr("unlearn_core.data.io.encoded_images._MAX_CACHED_PIXELS", max_pixels)
    monkeypatch.setattr(ImageFiles, "_load_file", lambda files, row: reads.append(row) or load(files, row))
    inputs = listing.reader.load_inputs(listing.rows, PIXELS)
    for batch, values in zip(batches, expected, strict=True):
        assert np.array_equal(inputs.index_select(0, batch), values)
    assert len(reads) == 6 + reread_count
