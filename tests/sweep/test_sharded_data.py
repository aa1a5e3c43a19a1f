"""Sweeps on tables and shards: equal features across formats, read counts, bad images and erasure."""

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import orchestration
from orchestration.cli import app
from orchestration.commands.erase.rows import erase_rows
from orchestration.commands.erase.targets import remove_target
from orchestration.config.loader import load_sweep
from orchestration.execution.ray.job_archive import stage_job_files
from orchestration.store.backends import s3
from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.records import Store
from orchestration.store.scans import read_scan
from tests.support.image_tables import (
    ImageRecord,
    encode_array,
    write_image_directory,
    write_parquet_parts,
    write_path_table,
    write_tar,
    write_tar_shards,
)
from tests.support.processes import write_sweep_file as write_sweep
from tests.support.sweeps import build_sweep_plan
from unlearn_core.errors import InputError

FORMAT_WRITERS = {
    "folder": ("folder", write_image_directory),
    "paths": ("table", write_path_table),
    "parts": ("table", write_parquet_parts),
    "shards": ("webdataset", write_tar_shards),
}


def generate_image_records(count=60):
    """Returns `count` noise images in three sizes, with interleaved classes and four rows per group."""
    generator = np.random.default_rng(0)
    return [
        ImageRecord(
            f"photo{row:03}",
            encode_array(generator.integers(0, 256, (40 + row % 3, 50, 3), np.uint8), "JPEG"),
            ["cat", "dog", "owl"][row % 3],
            "train" if row < 0.8 * count else "test",
            f"person{row // 4}",
        )
        for row in range(count)
    ]


def build_sweep(key, location, **data):
    return {
        "name": "forms",
        "data": {key: str(location), **data},
        "model": {"backbone": "small-cnn", "frozen": True, "image_size": 16},
        "forget": [{"classes": ["cat"]}],
        "methods": ["mask-logits"],
        "precision": "float32",
    }


def extract_features(sweep, store):
    return orchestration.features(sweep, store=store, executor="in-process")


def load_features_by_key(sweep, store):
    assert extract_features(sweep, store)["complete"]
    (models,), opened_store, features = build_sweep_plan(sweep, store).models, Store(store), {}
    catalog = models.dataset.catalog
    for split, sample_table in zip(models.plan_feature_cache(), (catalog.train, catalog.test), strict=True):
        values = torch.cat(
            [opened_store.load_tensors(shard)["x"] for shard in opened_store.require(split)["shards"]]
        )
        for name, label, row in zip(
            sample_table.ids, opened_store.load_tensors(split)["y"], values, strict=True
        ):
            features[name.rpartition("/")[2].removesuffix(".png")] = catalog.classes[label], row
    return features


def upload_to_s3(path, bucket):
    directory = path if path.is_dir() else path.parent
    for file in directory.rglob("*"):
        if file.is_file():
            s3.get_client().put_object(
                **s3.to_object_arguments(f"{bucket}/{file.relative_to(directory)}"), Body=file.read_bytes()
            )
    return bucket if path.is_dir() else f"{bucket}/{path.name}"


@pytest.mark.parametrize("on_s3", [False, True], ids=["disk", "s3"])
@pytest.mark.parametrize("data_format", ["paths", "parts", "shards"])
def test_all_formats_give_same_features_as_directory(data_format, on_s3, tmp_path, request):
    (key, write), rows = FORMAT_WRITERS[data_format], generate_image_records()
    expected = load_features_by_key(
        build_sweep("folder", write_image_directory(tmp_path / "folder", rows)), tmp_path / "a"
    )
    location = write(tmp_path / "data", rows)
    location = upload_to_s3(location, request.getfixturevalue("bucket")) if on_s3 else location
    actual = load_features_by_key(build_sweep(key, location), tmp_path / "b")
    assert actual.keys() == expected.keys() == {row.key for row in rows}
    for name, (label, values) in expected.items():
        assert actual[name][0] == label
        torch.testing.assert_close(actual[name][1], values)
    assert not torch.allclose(expected["photo000"][1], expected["photo001"][1], rtol=1e-2)


@pytest.mark.parametrize("data_format", ["parts", "shards"])
def test_s3_shard_is_fetched_once_per_cache(data_format, tmp_path, bucket, s3_server, monkeypatch):
    (key, write), store = FORMAT_WRITERS[data_format], tmp_path / "store"
    data = write(tmp_path / "data", generate_image_records(500), rows_per_file=200)
    size, sweep = (
        sum(file.stat().st_size for file in data.iterdir()),
        build_sweep(key, upload_to_s3(data, bucket)),
    )

    def measure_traffic(action):
        s3_server.requests.clear()
        s3_server.sent.clear()
        action()
        return len(s3_server.requests), s3_server.sent.total() / size

    orchestration.plan(sweep, store=store)
    assert not store.exists()
    request_count, read_ratio = measure_traffic(lambda: extract_features(sweep, store))
    assert request_count < 19 and 1 <= read_ratio < 1.15
    monkeypatch.setenv("UNLEARN_CACHE_DIR", str(tmp_path / "another node"))
    assert measure_traffic(lambda: extract_features(sweep, store))[1] < 0.15
    sweep["model"]["image_size"] = 20
    request_count, read_ratio = measure_traffic(lambda: extract_features(sweep, store))
    assert request_count < 60 and 0.5 < read_ratio < 1.3
    monkeypatch.setenv("UNLEARN_CACHE_GB", "0")  # as when other nodes have made the scans
    assert 1.5 < measure_traffic(lambda: extract_features(sweep, tmp_path / "new store"))[1] < 2.3


@pytest.mark.parametrize("data_format", FORMAT_WRITERS)
def test_all_unreadable_images_are_reported_and_skippable(data_format, tmp_path):
    (key, write), rows = FORMAT_WRITERS[data_format], generate_image_records()
    for row, content in ((0, b""), (41, rows[41].content[:700]), (59, b"<html>404</html>")):
        rows[row] = rows[row]._replace(content=content)
    location = write(tmp_path / "data", rows)
    if data_format == "paths":
        (tmp_path / "data/images/photo000.png").unlink()
    with pytest.raises(
        InputError, match=r"(?s)^3 images cannot be read:.*data\.skip_unreadable=true"
    ) as error:
        extract_features(build_sweep(key, location), tmp_path / "store")
    assert all(f"photo{row:03}" in str(error.value) for row in (0, 41, 59))
    sweep = build_sweep(key, location, skip_unreadable=True)
    assert [cache["rows"] for cache in extract_features(sweep, tmp_path / "store")["caches"]] == [46, 11]
    assert any(
        note.startswith("3 images of") for note in build_sweep_plan(sweep, tmp_path / "store").warnings
    )


@pytest.mark.parametrize("data_format", FORMAT_WRITERS)
def test_train_test_duplicates_are_counted(data_format, tmp_path):
    (key, write), rows = FORMAT_WRITERS[data_format], generate_image_records()

    def get_duplicate_warnings(name):
        plan = build_sweep_plan(build_sweep(key, write(tmp_path / name, rows)), tmp_path / "store")
        return [note[:21] for note in plan.warnings if "identical" in note]

    assert get_duplicate_warnings("clean") == []
    for row in (50, 58):
        rows[row] = rows[row]._replace(content=rows[3].content)
    assert get_duplicate_warnings("copied") == ["2 of the 12 test rows"]


def test_decoded_shards_are_shared_across_normalisations(tmp_path):
    sweep = build_sweep("webdataset", write_tar_shards(tmp_path / "data", generate_image_records()))
    sweep["model"] = {"backbone": "small-cnn", "image_size": 16}

    def count_pack_jobs(*preprocess):
        plan = build_sweep_plan(
            {**sweep, "compare": {"model.preprocess": list(preprocess)}}, tmp_path / "store"
        )
        for models in plan.models:
            models.plan_original(0, top_only=False)
        return sum(job.stage.kind == "pack" for job in plan.upstream.values())

    assert count_pack_jobs({"mean": [0.1] * 3}, {"mean": [0.9] * 3}) == count_pack_jobs({"crop": 1}) == 2
    assert count_pack_jobs({"crop": 0.5}, {"crop": 1}) == 4


@pytest.mark.parametrize("data_format", ["parts", "shards"])
def test_erasing_group_removes_scans_and_cached_copies(data_format, tmp_path, bucket):
    (key, write), store = FORMAT_WRITERS[data_format], tmp_path / "store"
    uri = upload_to_s3(write(tmp_path / "data", generate_image_records()), bucket)
    extract_features(build_sweep(key, uri), store)

    assert "person2" in read_scanned_groups(store) and len(NodeCache().list_origins()) == 3
    (list_path := tmp_path / "people.csv").write_text("group\nperson2\n")
    receipt = erase_rows(str(store), uri, [list_path])
    assert receipt["entries"] == [{"kind": "group", "name": "person2", "status": "erased", "rows": 4}]
    assert (receipt["shards"], read_scanned_groups(store), NodeCache().list_origins()) == (1, set(), {})

    excluding_sweep = build_sweep(key, uri, exclude=str(list_path))
    assert extract_features(excluding_sweep, store)["caches"][0]["rows"] == 44
    remove_target(str(store), uri)
    assert not read_scanned_groups(store) and not list(store.glob("tensors/features/*"))


def read_scanned_groups(store):
    scans = [read_scan(Store(store), name) for name, _ in Store(store).blobs.list_sizes("scans")]
    return {name for scan in scans for name in scan["group"].to_pylist()}


def test_id_that_differs_across_versions_is_ambiguous(tmp_path):
    rows, store = generate_image_records(), tmp_path / "store"
    extract_features(
        sweep := build_sweep("webdataset", data := write_tar_shards(tmp_path / "data", rows)), store
    )
    (list_path := tmp_path / "list.csv").write_text("id\nphoto003\n")
    assert (
        erase_rows(str(store), str(data), [list_path], dry_run=True)["entries"][0]["status"] == "would_erase"
    )
    write_tar(
        data / "train-extra.tar",
        [("photo000.cls", b"cat"), ("photo000.png", rows[1].content), ("photo000.json", b'{"group": "new"}')],
    )
    extract_features({**sweep, "name": "later"}, store)
    with pytest.raises(InputError, match="ambiguous"):
        erase_rows(str(store), str(data), [list_path])


def test_erasure_covers_scans_of_data_with_shared_shard(tmp_path):
    store = tmp_path / "store"
    for name, rows in (("a", generate_image_records(400)), ("b", generate_image_records(400)[:-1])):
        extract_features(
            {
                **build_sweep("webdataset", write_tar_shards(tmp_path / name, rows, rows_per_file=200)),
                "name": name,
            },
            store,
        )
    (list_path := tmp_path / "people.csv").write_text("group\nperson2\n")
    assert len(erase_rows(str(store), str(tmp_path / "a"), [list_path])["data"]) == 2
    assert "person2" not in read_scanned_groups(store)


def test_scans_omit_excluded_and_deleted_groups(tmp_path):
    rows, store = generate_image_records(), tmp_path / "store"
    data = write_tar_shards(tmp_path / "data", rows)
    (list_path := tmp_path / "people.csv").write_text("group\nperson2\n")
    extract_features(build_sweep("webdataset", data, exclude=str(list_path)), store)
    assert "person2" not in read_scanned_groups(store) and "person14" in read_scanned_groups(store)
    write_tar_shards(data, [row for row in rows if row.group != "person14"])
    extract_features({**build_sweep("webdataset", data), "name": "later"}, store)
    assert "person14" not in read_scanned_groups(store) and "person2" in read_scanned_groups(store)


def test_removal_deletes_hashes_of_skipped_images(tmp_path):
    rows, store = generate_image_records(), tmp_path / "store"
    rows[0] = rows[0]._replace(content=b"no image")
    extract_features(
        build_sweep("folder", data := write_image_directory(tmp_path / "data", rows), skip_unreadable=True),
        store,
    )
    remove_target(str(store), str(data))
    assert not list(store.glob("records/*/*"))


def test_plan_without_scans_accepts_row_numbers(tmp_path):
    data = write_parquet_parts(
        tmp_path / "data", [row._replace(key="same") for row in generate_image_records()]
    )
    (list_path := tmp_path / "rows.csv").write_text("row\n3\n")
    extract_features(sweep := build_sweep("table", data, exclude=str(list_path)), store := tmp_path / "store")
    assert orchestration.plan(sweep, store=store)["cells"]


def test_scans_of_rejected_sweep_are_removable(tmp_path):
    sweep = build_sweep("webdataset", data := write_tar_shards(tmp_path / "data", generate_image_records()))
    with pytest.raises(InputError, match="unknown class 'cow'"):
        extract_features({**sweep, "forget": [{"classes": ["cow"]}]}, store := tmp_path / "store")
    assert list(store.glob("scans/*/*"))
    assert remove_target(str(store), str(data))["bytes"] and not list(store.glob("scans/*/*"))


@pytest.mark.parametrize("data_format", ["paths", "parts", "shards"])
def test_holdout_splits_keep_groups_intact(data_format, tmp_path):
    (key, write), rows = (
        FORMAT_WRITERS[data_format],
        [row._replace(split="train") for row in generate_image_records(120)],
    )
    (models,) = build_sweep_plan(build_sweep(key, write(tmp_path / "data", rows)), tmp_path / "store").models
    catalog, is_held_out = models.dataset.catalog, models.dataset.labels[0][2] == 1
    group_sets = [
        set(groups)
        for groups in (
            catalog.train.groups[is_held_out],
            catalog.train.groups[~is_held_out],
            catalog.test.groups,
        )
    ]
    assert all(group_sets) and sum(map(len, group_sets)) == 30


def test_staging_includes_images_referenced_by_table(tmp_path):
    rows = generate_image_records(3)
    write_path_table(tmp_path / "paths", rows)
    write_parquet_parts(tmp_path / "parts", rows)
    for name, table, image_count in (("a", "paths/labels.csv", 3), ("b", "parts/train-0000.parquet", 0)):
        file = write_sweep(tmp_path / "sweep.yaml", build_sweep("table", table))
        stage_job_files(load_sweep(file), file, tmp_path / name)
        (staged_table,) = (tmp_path / name).glob(f"files/**/{table}")
        assert len(list(staged_table.parent.glob("images/*.png"))) == image_count


def test_shard_pattern_is_read_from_s3_and_staged_for_upload(tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri, pattern = (
        upload_to_s3(write_tar_shards(tmp_path / "data", generate_image_records(), 12), bucket),
        "{train-{0001..0002},test-0000}.tar",
    )
    (models,) = build_sweep_plan(build_sweep("webdataset", f"{uri}/{pattern}"), tmp_path / "store").models
    assert (len(models.dataset.catalog.train), len(models.dataset.catalog.test)) == (24, 12)
    file = write_sweep(tmp_path / "sweep.yaml", build_sweep("webdataset", f"data/{pattern}"))
    stage_job_files(load_sweep(file), file, tmp_path / "job")
    assert len(list(tmp_path.glob("job/files/data/*.tar"))) == 3


def test_forget_reports_and_skips_unreadable_shard_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        row._replace(content=b"") if row.key in ("photo000", "photo059") else row
        for row in generate_image_records()
    ]
    write_tar_shards(tmp_path / "data", rows)
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.tensor([9.0, 0, 0])}, "own.pt")
    flags = [
        "--backbone=tests.data.test_format_contract:mean_colour",
        "--image-size=8",
        "--classes=cat,dog,owl",
    ]
    assert CliRunner().invoke(app, ["import", "own.pt", *flags, "--out=model"]).exit_code == 0
    request = [
        "forget",
        "model",
        "--data=data",
        "--classes=cat",
        "--method=mask-logits",
        "--out=new",
        "--json",
    ]
    with pytest.raises(InputError, match=r"(?s)2 images cannot be read.*photo059.*--skip-unreadable"):
        CliRunner().invoke(app, request, catch_exceptions=False)
    result = CliRunner().invoke(app, [*request, "--skip-unreadable"], catch_exceptions=False)
    assert "were left out: 'photo000', 'photo059'" in result.stdout
