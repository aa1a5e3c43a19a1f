"""The same CIFAR-10 images in each form that a user may have, at two sizes, through the commands."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timing import BenchmarkContext, BenchmarkResults, run_command, run_sweep_command
from tests.support.image_tables import (
    ImageRecord,
    write_image_directory,
    write_parquet_parts,
    write_path_table,
    write_tar_shards,
)

_ROW_COUNTS, _ROWS_PER_FILE, _WIDTH = (600, 30_000), 5000, 512
_BACKBONE = {"backbone": "resnet18", "weights": "imagenet", "frozen": True, "image_size": 64}


def _sample_rows(directory: Path, row_count: int) -> list[ImageRecord]:
    """Five in six are training images. Classes are mixed, as they are in real shards."""
    generator, rows = np.random.default_rng(0), []
    for split, fraction in (("train", 5 / 6), ("test", 1 / 6)):
        files = sorted((directory / split).glob("*/*"))
        for index in generator.permutation(len(files))[: round(row_count * fraction)]:
            rows.append(
                ImageRecord(f"{len(rows):06}", files[index].read_bytes(), files[index].parent.name, split)
            )
    return rows


def _write_vectors(path: Path, rows: list[ImageRecord]) -> Path:
    """Writes Parquet parts with a synthetic vector in place of each image."""
    _, labels = np.unique([row.label for row in rows], return_inverse=True)
    vectors = np.random.default_rng(0).normal(size=(len(rows), _WIDTH)).astype(np.float32)
    vectors[np.arange(len(rows)), labels] += 8
    columns = {"label": [row.label for row in rows], "split": [row.split for row in rows]}
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), _WIDTH), **columns})
    path.mkdir()
    for start in range(0, len(rows), _ROWS_PER_FILE):
        pq.write_table(table.slice(start, _ROWS_PER_FILE), path / f"part-{start:06}.parquet")
    return path


_FORMATS: dict[str, tuple[str, Callable[[Path, list[ImageRecord]], Path]]] = {
    "folder": ("folder", write_image_directory),
    "csv": ("table", write_path_table),
    "parquet": ("table", lambda path, rows: write_parquet_parts(path, rows, _ROWS_PER_FILE, group_rows=1000)),
    "tar": ("webdataset", lambda path, rows: write_tar_shards(path, rows, _ROWS_PER_FILE)),
    "vectors": ("features", _write_vectors),
}


def measure_readers(context: BenchmarkContext) -> BenchmarkResults:
    """Every form of images has the same frozen backbone, so the differences are those of reading."""
    if context.cifar10 is None:
        yield {"skipped": "it needs --cifar10"}
        return
    for row_count in _ROW_COUNTS:
        rows = _sample_rows(context.cifar10, row_count)
        for format_name, (key, write) in _FORMATS.items():
            data, store = (
                write(context.scratch / f"{format_name}-{row_count}", rows),
                context.scratch / f"store-{format_name}-{row_count}",
            )
            backbone = {} if key == "features" else _BACKBONE
            sweep = {
                "name": format_name,
                "data": {key: str(data)},
                "model": {**backbone, "head": "ridge"},
                "forget": [{"classes": ["ship"]}],
                "methods": ["exact"],
                "retrain": False,
                "audits": [],
            }
            results = {command: run_sweep_command(command, sweep, store) for command in ("plan", "run")}
            model = Path(f"{store}-v0")
            run_command("export", format_name, "--store", store, "--method", "original", "--out", model)
            results["forget"] = run_command(
                "forget", model, "--data", data, "--classes", "ship", "--out", f"{store}-v1"
            )
            yield {
                "form": format_name,
                "rows": row_count,
                **{f"{name}_s": result.seconds for name, result in results.items()},
            }
