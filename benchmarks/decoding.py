"""Feature extraction from local tar shards with a backbone that costs nothing, beside a bare Pillow pool.

    python -m benchmarks.decoding --imagenet JPEGS --folder SCRATCH [--images 1000] [--concurrent]

Each size is measured twice: with new shards, and for a second backbone, when the scans are stored. Imports
are left out. `main_us` is the CPU time for an image in the one process that feeds the device, in all its
threads. The conversion to normalised floats, which a GPU would do, is left out with the backbone.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import orchestration
from tests.support.image_tables import ImageRecord, write_tar_shards
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.process_pool import close_process_pool, count_processes
from unlearn_core.models.classifier import Classifier

_ROWS_PER_SHARD, _MIN_SHARD_COUNT, _FEATURE_WIDTH = 1250, 10, 512


def write_shards(directory: Path, jpegs: list[bytes], image_count: int) -> Path:
    """Repeats `jpegs`, each copy with bytes of its own after the image's end."""
    rows = [
        ImageRecord(
            f"{row:08}",
            jpegs[row % len(jpegs)] + b"%d" % row,
            row % 10,
            "train" if row < 0.9 * image_count else "val",
        )
        for row in range(image_count)
    ]
    return write_tar_shards(
        directory, rows, min(_ROWS_PER_SHARD, image_count // _MIN_SHARD_COUNT), extension="jpg"
    )


def get_children_cpu_seconds() -> float:
    close_process_pool()  # only children that have been waited for are counted
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_extraction(shards: Path, store: Path, mean: float) -> dict[str, float]:
    sweep = {
        "name": "decoding",
        "data": {"webdataset": str(shards)},
        "model": {
            "backbone": "small-cnn",
            "frozen": True,
            "image_size": 224,
            "preprocess": {"crop": 0.875, "mean": [mean]},
        },
        "forget": [{"classes": [0]}],
        "methods": ["mask-logits"],
        "resources": {"features": {"cpus": count_processes(), "gpus": 0}},
    }
    start_children, start_cpu, start_wall = (
        get_children_cpu_seconds(),
        time.process_time(),
        time.perf_counter(),
    )
    with (
        patch.object(Classifier, "embed", lambda model, x: x[:, 0, :].flatten(1)[:, :_FEATURE_WIDTH].float()),
        patch.object(ImagePreprocessing, "to_inputs", lambda pixels, images: images),
        patch(
            "unlearn_core.data.dataset_view._MAX_BATCH_VALUE_COUNTS", {"cuda": 40_000_000}
        ),  # a GPU's batches
    ):
        assert orchestration.features(sweep, store=store, executor="in-process")["complete"]
    return {
        "wall": time.perf_counter() - start_wall,
        "main": time.process_time() - start_cpu,
        "workers": get_children_cpu_seconds() - start_children,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imagenet", type=Path, required=True, help="Some ImageNet JPEGs, as WNID/*.JPEG.")
    parser.add_argument("--folder", type=Path, required=True, help="An empty scratch folder.")
    parser.add_argument("--images", type=int, default=1000, help="The smaller size.")
    parser.add_argument(
        "--concurrent",
        action="store_true",
        help="Run the bare pool at the same time, so that a busy machine slows both alike.",
    )
    arguments = parser.parse_args()
    directory, jpegs = (
        arguments.folder.resolve(),
        [path.read_bytes() for path in sorted(arguments.imagenet.rglob("*.JPEG"))],
    )
    measure_extraction(write_shards(directory / "warm-up", jpegs, 100), directory / "store-warm-up", 0.5)
    for image_count in (arguments.images, 10 * arguments.images):
        shards = write_shards(directory / "shards", jpegs, image_count)
        for label, mean in (("new shards", 0.5), ("scans stored", 0.4)):
            command = ["-m", "benchmarks.stock.decode", arguments.imagenet, image_count, count_processes()]
            with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as process:
                if not arguments.concurrent:
                    process.wait()
                seconds = measure_extraction(shards, directory / f"store-{image_count}", mean)
                bare = json.loads(process.communicate()[0])
            result = {
                "images": image_count,
                "run": label,
                "bare_us": 1e6 * bare["cpu_s"] / image_count,
                **{f"{name}_us": 1e6 * seconds[name] / image_count for name in ("workers", "main")},
                "cpu_ratio": bare["cpu_s"] / (seconds["workers"] + seconds["main"]),
                "main_allows_per_s": image_count / seconds["main"],
                **({} if arguments.concurrent else {"wall_ratio": bare["wall_s"] / seconds["wall"]}),
            }
            print(
                json.dumps(
                    {
                        name: float(f"{value:.4g}") if isinstance(value, float) else value
                        for name, value in result.items()
                    }
                ),
                flush=True,
            )
        shutil.rmtree(shards)


if __name__ == "__main__":
    main()
