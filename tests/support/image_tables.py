"""Writes the same images as a directory, a table of paths, Parquet parts or tar shards."""

import csv
import io
import json
import tarfile
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


class ImageRecord(NamedTuple):
    key: str
    content: bytes
    label: str | int
    split: str
    group: str | None = None


def encode_array(array, image_format="PNG"):
    Image.fromarray(array).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def _split_into_files(rows, rows_per_file):
    """Yields the name and the rows of each file, with at most `rows_per_file` rows of one split."""
    for split, split_rows in groupby(sorted(rows, key=lambda row: row.split), lambda row: row.split):
        split_rows = list(split_rows)
        for index, start in enumerate(range(0, len(split_rows), rows_per_file)):
            yield f"{split}-{index:04}", split_rows[start : start + rows_per_file]


def write_image_directory(path, rows):
    for row in rows:
        (path / row.split / str(row.label)).mkdir(parents=True, exist_ok=True)
        (path / row.split / str(row.label) / f"{row.key}.png").write_bytes(row.content)
    return path


def write_path_table(path, rows, name="labels.csv"):
    (path / "images").mkdir(parents=True, exist_ok=True)
    records = []
    for row in rows:
        (path / "images" / f"{row.key}.png").write_bytes(row.content)
        group = {"group": row.group} if row.group else {}
        records.append({"image": f"images/{row.key}.png", "label": row.label, "split": row.split, **group})
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), path / name)
    else:
        with (path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(records[0]), *(record.values() for record in records)])
    return path / name


def write_parquet_parts(path, rows, rows_per_file=40, classes=None, group_rows=16):
    """Writes `rows` as Hugging Face's `datasets` does. With `classes`, labels must be integers."""
    path.mkdir(parents=True, exist_ok=True)
    features = {
        "image": {"_type": "Image"},
        **({"label": {"_type": "ClassLabel", "names": classes}} if classes else {}),
    }
    for name, file_rows in _split_into_files(rows, rows_per_file):
        columns = {
            "image": [{"bytes": row.content, "path": f"{row.key}.png"} for row in file_rows],
            "label": [row.label for row in file_rows],
            **({"group": [row.group for row in file_rows]} if file_rows[0].group else {}),
        }
        table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
        pq.write_table(table, path / f"{name}.parquet", row_group_size=group_rows)
    return path


def write_tar(path, members):
    """`members` are pairs of a name and its content."""
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_tar_shards(path, rows, rows_per_file=40, suffix=".tar", extension="png"):
    path.mkdir(parents=True, exist_ok=True)
    for name, file_rows in _split_into_files(rows, rows_per_file):
        members = []
        for row in file_rows:
            members += [(f"{row.key}.cls", str(row.label).encode()), (f"{row.key}.{extension}", row.content)]
            members += [(f"{row.key}.json", json.dumps({"group": row.group}).encode())] * bool(row.group)
        write_tar(path / f"{name}{suffix}", members)
    return path


def write_arrow_directory(path, rows, classes=None):
    """Writes `rows` as `DatasetDict.save_to_disk` does. With `classes`, labels must be integers."""
    for parquet_path in sorted(write_parquet_parts(path, rows, len(rows), classes).glob("*.parquet")):
        table, directory = pq.read_table(parquet_path), path / parquet_path.name.partition("-")[0]
        directory.mkdir(exist_ok=True)
        with pa.ipc.new_stream(str(directory / "data-00000-of-00001.arrow"), table.schema) as writer:
            writer.write_table(table, max_chunksize=7)
        (directory / "state.json").write_text("{}")
        parquet_path.unlink()
    return path


def write_records(path, records):
    """Writes dicts as JSON Lines or CSV, by the extension of `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(record)}\n" for record in records)
        else:
            csv.writer(file).writerows([list(records[0]), *(record.values() for record in records)])


def write_labelled_splits(path, rows, name="metadata.jsonl"):
    """Writes flat images and the labels file `name` for each split. `_classes.csv` has one-hot columns."""
    classes = sorted({str(row.label) for row in rows})
    for split in {row.split for row in rows}:
        (path / split).mkdir(parents=True, exist_ok=True)
        records = []
        for row in (row for row in rows if row.split == split):
            (path / split / f"{row.key}.png").write_bytes(row.content)
            one_hot = {label: int(label == str(row.label)) for label in classes}
            labels = one_hot if name == "_classes.csv" else {"label": row.label}
            records.append(
                {"file_name": f"{row.key}.png", **labels, **({"user": row.group} if row.group else {})}
            )
        write_records(path / split / name, records)
    return path


def write_kaggle_directory(path, rows):
    """Writes `train.csv` and so on, which give only the stems of the images in `train_images/`."""
    for split in {row.split for row in rows}:
        (path / f"{split}_images").mkdir(parents=True, exist_ok=True)
        split_rows = [row for row in rows if row.split == split]
        for row in split_rows:
            (path / f"{split}_images" / f"{row.key}.png").write_bytes(row.content)
        write_records(path / f"{split}.csv", [{"image": row.key, "label": row.label} for row in split_rows])
    return path


def write_image_arrays(path, rows):
    """Writes a .npz file as MedMNIST does."""
    arrays = {}
    for split in {row.split for row in rows}:
        split_rows = [row for row in rows if row.split == split]
        arrays[f"{split}_images"] = np.stack([Image.open(io.BytesIO(row.content)) for row in split_rows])
        arrays[f"{split}_labels"] = np.array([[row.label] for row in split_rows])
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    return path
