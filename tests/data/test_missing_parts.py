"""A data set that lacks one of its tar shards or Parquet parts is refused."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_image_tables import build_grey_records, read_source
from tests.support.image_tables import write_parquet_parts, write_tar_shards
from unlearn_core.data.sources import resolve_location
from unlearn_core.data.sources.tabular.part_files import PartFiles
from unlearn_core.errors import InputError


def list_parts(directory, stems, suffix=".tar"):
    for stem in stems.split():
        (directory / stem).parent.mkdir(exist_ok=True)
        (directory / f"{stem}{suffix}").touch()
    return PartFiles.from_location(resolve_location(directory), (suffix,)).names


@pytest.mark.parametrize(("write", "suffix"), [(write_tar_shards, ".tar"), (write_parquet_parts, ".parquet")])
def test_missing_part_is_rejected(tmp_path, write, suffix):
    write(tmp_path, build_grey_records(), 2)
    assert len(read_source(tmp_path).train) == 8
    (tmp_path / f"train-0002{suffix}").unlink()
    with pytest.raises(InputError, match=f"1 of 4 numbered files are missing: train-0002{suffix}"):
        read_source(tmp_path)


@pytest.mark.parametrize(
    ("stems", "missing"),
    [
        ("00000 00002", "00001.tar"),
        ("shard8 shard1 shard2 shard3 shard4 shard5 shard6 shard9 shard10", "shard7.tar"),
        ("train/0 train/2 test/0 test/1", "train/1.tar"),
        ("train-0001 train-0002 test-0000", "train-0000.tar"),
        ("train-0002 train-0003", "train-0001.tar"),
        ("train-0000 train-0001 test-0003", "test-0002.tar"),
        ("imagenet1k-train-00 imagenet1k-train-02", "imagenet1k-train-01.tar"),
        ("train-0-of-3 train-1-of-3", "train-2-of-3"),
        ("train-1-of-3 train-3-of-3", "train-2-of-3"),
        ("train-00001-of-00002-5f3a", "train-00000-of-00002"),
    ],
)
def test_numbering_gap_error_names_file(tmp_path, stems, missing):
    with pytest.raises(InputError, match=rf"1 of \d+ numbered files are missing: {missing}\. "):
        list_parts(tmp_path, stems)


@pytest.mark.parametrize(
    "stems",
    [
        "train-0001 train-0002 test-0001",
        "train-0000 train-0001 test-0002",
        "train-1-of-2 train-2-of-2 test-0-of-1",
        "photos-2021 photos-2023",
        "n01440764 n01443537",
        "label=cat/part-0 label=cat/part-2 label=dog/part-1",
        "part-00000-9c1e-c000.snappy part-00003-9c1e-c000.snappy",
    ],
)
def test_complete_or_unnumbered_parts_are_accepted(tmp_path, stems):
    assert len(list_parts(tmp_path, stems)) == len(stems.split())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("_info.json", {"splits": {"train": {"filenames": ["train-0.tar", "train-1.tar"]}}}),
        ("sizes.json", {"train-0.tar": 5, "train-1.tar": 5}),
        ("wids-meta.json", {"shardlist": [{"url": "train-0.tar"}, {"url": "data/train-1.tar"}]}),
        ("nshards.txt", 2),
    ],
)
def test_index_file_reveals_a_missing_last_shard(tmp_path, name, content):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"{name} (lists .*train-1.tar|states 2 shards)"):
        list_parts(tmp_path, "train-0")
    assert len(list_parts(tmp_path, "train-0 train-1")) == 2


def test_parquet_summary_reveals_a_missing_part(tmp_path):
    table, metadata = pa.table({"label": [1]}), []
    for name in ("first.parquet", "second.parquet"):
        pq.write_table(table, tmp_path / name, metadata_collector=metadata)
        metadata[-1].set_file_path(name)
    pq.write_metadata(table.schema, tmp_path / "_metadata", metadata_collector=metadata)
    assert len(list_parts(tmp_path, "", ".parquet")) == 2
    (tmp_path / "second.parquet").unlink()
    with pytest.raises(InputError, match=r"_metadata lists .*second\.parquet"):
        list_parts(tmp_path, "", ".parquet")
