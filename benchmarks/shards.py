"""Builds a feature cache from shards on a local S3 server, at two sizes, and kills and resumes the larger.

    python -m benchmarks.shards --imagenet JPEGS --folder SCRATCH [--images 500] [--format table] [--nodes 2]

The shards repeat the given JPEGs, each copy with bytes of its own after the image's end. The backbone is
tiny, so that the time is that of reading and decoding. The store is on disk, so all traffic is the data's.
"""

import argparse
import json
import os
import shutil
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.imagenet_shape import ROW_COUNTS, read_private_bytes
from tests.support import servers
from tests.support.image_tables import ImageRecord, encode_array, write_parquet_parts, write_tar_shards
from tests.support.processes import MonitoredProcess, filter_running, start_unlearn_process, write_sweep_file
from tests.support.ray_cluster import LocalRayCluster


def upload_shards(
    jpegs: list[bytes], image_count: int, rows_per_shard: int, format_name: str, directory: Path
) -> tuple[str, int, int]:
    """Returns the shards' URI, their number and their bytes. Labels are mixed, as in real shards."""
    from orchestration.store.backends import s3

    labels, shard_directory = (
        np.random.default_rng(0).integers(0, 10, image_count).tolist(),
        directory / "shards",
    )
    rows = [
        ImageRecord(
            f"{row:08}",
            jpegs[row % len(jpegs)] + b"%d" % row,
            label,
            "train" if row < 0.9 * image_count else "val",
        )
        for row, label in enumerate(labels)
    ]
    if format_name == "table":
        write_parquet_parts(shard_directory, rows, rows_per_shard, group_rows=100)
    else:
        write_tar_shards(shard_directory, rows, rows_per_shard, extension="jpg")
    files = list(shard_directory.iterdir())
    for file in files:
        s3.get_client().upload_file(str(file), "benchmark", f"{image_count}/{file.name}")
    byte_count = sum(file.stat().st_size for file in files)
    shutil.rmtree(shard_directory)
    return f"s3://benchmark/{image_count}", len(files), byte_count


def monitor_command(
    proxy: servers.TcpProxy, run: MonitoredProcess, size: int, kill_when=lambda: False
) -> dict[str, float]:
    """Monitors `run` until it exits, or kills its process tree once `kill_when` returns true."""

    def identify_client(port: int) -> str:
        with suppress(psutil.Error):
            if any(
                connection.laddr and connection.laddr.port == port
                for connection in run.process.net_connections()
            ):
                return "driver"
        return "workers"

    proxy.requests.clear()
    proxy.sent.clear()
    proxy.name_client, start_time, peak_bytes, cpu_seconds = identify_client, time.monotonic(), 0, {}
    with run:
        while run.process.poll() is None and not kill_when():
            run.scan_process_tree()
            peak_bytes = max(peak_bytes, read_private_bytes(run.process))
            for process in filter_running(run.family):
                with suppress(psutil.Error):
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.3)
        assert not run.process.poll(), run.stderr
    return {
        "requests": len(proxy.requests),
        "times_read": round(proxy.sent.total() / size, 3),
        "driver_kb_read": round(proxy.sent["driver"] / 1e3),
        "driver_peak_mb": round(peak_bytes / 1e6),
        "cpu_s": round(sum(cpu_seconds.values())),
        "seconds": round(time.monotonic() - start_time),
        **(json.loads(run.stdout).get("work", {}) if run.stdout else {}),
    }


def measure_imagenet_plan(proxy: servers.TcpProxy, directory: Path) -> dict[str, float]:
    """Plans the shipped sweep from stored scans of 1,088 shards. They are fake, and the files empty."""
    import pyarrow as pa

    from orchestration.planning.data.scan_cache import ScanCache
    from orchestration.store.records import Store
    from unlearn_core.data.io.containers import KEY, ScanBuilder
    from unlearn_core.data.sources import ReadOptions, open_source, resolve_location

    def build_fake_scan(call):
        tree, name, _ = call.args
        builder, rows = ScanBuilder(tree, name, skim=True), range(counts[name])
        builder.add_image(0, 1, encode_array(np.zeros((375, 500, 3), np.uint8)))
        for row in rows[1:]:
            builder.add_image(row, row, None)
        columns = {column: pa.nulls(len(rows), pa.string()) for column in call.func.__self__.candidate_fields}
        columns[KEY] = [f"n01440764_{name[:-4]}{row}" for row in rows]
        return builder.build_table(
            {**columns, "cls": [str((row + 31 * int(name[-8:-4])) % 1000) for row in rows]}, names=["cls"]
        )

    counts = {
        f"{split}-{index:04}.tar": len(shard_rows)
        for split, rows, file_count in (
            ("train", ROW_COUNTS["train"], 1024),
            ("validation", ROW_COUNTS["test"], 64),
        )
        for index, shard_rows in enumerate(np.array_split(np.arange(rows), file_count))
    }
    (data := directory / "imagenet").mkdir()
    for name in counts:
        (data / name).touch()
    scans = ScanCache(Store(directory / "store-shape"), partial(map, build_fake_scan), dry_run=False)
    open_source(resolve_location(data), ReadOptions(scan=partial(scans.scan_files, str(data))))
    sweep = Path(__file__).parents[1] / "sweeps/papers/pulse-class-imagenet.yaml"
    run = start_unlearn_process(
        directory, "plan", sweep, f"data.webdataset={data}", "--store", directory / "store-shape", "--json"
    )
    result = monitor_command(proxy, run, size=1)
    return {
        **{name: result[name] for name in ("driver_peak_mb", "cpu_s", "seconds")},
        "scans_mb": round(sum(file.stat().st_size for file in directory.glob("store-shape/scans/*/*")) / 1e6),
        "disk_gb": round(json.loads(run.stdout)["disk_bytes"] / 1e9),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imagenet", type=Path, required=True, help="Some ImageNet JPEGs, as WNID/*.JPEG.")
    parser.add_argument("--folder", type=Path, required=True, help="An empty scratch folder.")
    parser.add_argument("--images", type=int, default=500, help="The smaller size.")
    parser.add_argument("--shard", type=int, default=225, help="The images in one shard.")
    parser.add_argument("--format", choices=["webdataset", "table"], default="webdataset")
    parser.add_argument("--shape", action="store_true", help="Only plan, at ImageNet-1k's full shape.")
    parser.add_argument(
        "--nodes", type=int, default=0, help="Only build the caches, on a cluster of this size."
    )
    arguments = parser.parse_args()
    (directory := arguments.folder.resolve()).mkdir(parents=True, exist_ok=True)
    jpegs = [path.read_bytes() for path in sorted(arguments.imagenet.rglob("*.JPEG"))]
    os.environ.update(AWS_ACCESS_KEY_ID="benchmark", AWS_SECRET_ACCESS_KEY="benchmark")
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    with servers.run_s3_server(directory) as proxy, ExitStack() as stack:
        from orchestration.store.backends import s3

        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        s3.get_client().create_bucket(Bucket="benchmark")
        if arguments.shape:
            print(json.dumps(measure_imagenet_plan(proxy, directory)))
            return
        cluster = stack.enter_context(LocalRayCluster()).start() if arguments.nodes else None
        for _ in range(arguments.nodes):
            cluster.add_node()
        for image_count in (arguments.images, 10 * arguments.images):
            uri, file_count, byte_count = upload_shards(
                jpegs, image_count, arguments.shard, arguments.format, directory
            )
            sweep = {
                "name": "shards",
                "data": {arguments.format: uri},
                "model": {"backbone": "small-cnn", "frozen": True, "image_size": 32},
                "forget": [{"classes": [0]}],
                "methods": ["mask-logits"],
            }
            file = write_sweep_file(directory / "sweep.yaml", sweep)

            def run_and_print(
                label,
                command,
                store,
                cache,
                kill_when=lambda: False,
                file=file,
                data=(image_count, file_count, byte_count),
            ):
                environment = {
                    **(cluster.env if cluster else os.environ),
                    "UNLEARN_CACHE_DIR": str(directory / f"cache-{cache}"),
                }
                executor_arguments = ["--executor", "ray"] * (command == "features")
                executor_arguments += ["--address", cluster.address] if cluster else []
                run = start_unlearn_process(
                    directory, command, file, "--store", store, "--json", *executor_arguments, env=environment
                )
                result = monitor_command(proxy, run, data[2], kill_when)
                description = {"images": data[0], "files": data[1], "mb": round(data[2] / 1e6), "run": label}
                print(json.dumps({**description, **result}), flush=True)

            store = directory / f"store-{image_count}"
            if not cluster:
                run_and_print("plan, before any run", "plan", store, image_count)
            run_and_print("first cache", "features", store, image_count)
        if cluster:
            return
        store = directory / "store-killed"

        def is_half_done() -> bool:
            return len(list(store.glob("scans/*/*.features.parquet"))) >= file_count // 2

        run_and_print("killed half way", "features", store, "killed", is_half_done)
        run_and_print("resumed on a node with no copies", "features", store, "other")
        uninterrupted, resumed = (
            {path.name for path in store_directory.glob("tensors/features/*")}
            for store_directory in (directory / f"store-{image_count}", store)
        )
        print(
            json.dumps(
                {"resumed_features_are_identical": uninterrupted == resumed, "shards": len(uninterrupted)}
            )
        )


if __name__ == "__main__":
    main()
