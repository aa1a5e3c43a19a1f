"""Many new shards are scanned in the pass that extracts their features."""

import pytest
import torch

from orchestration.commands.erase.rows import erase_rows
from orchestration.commands.erase.targets import remove_target
from orchestration.stages import container_scans, data
from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.scans import delete_other_versions
from tests.support.image_tables import write_parquet_parts, write_tar_shards
from tests.sweep.test_sharded_data import (
    build_sweep,
    extract_features,
    generate_image_records,
    load_features_by_key,
    upload_to_s3,
)
from unlearn_core.data.sources.parquet.embedded_images import ParquetImages
from unlearn_core.data.sources.webdataset.tar_reader import TarImages
from unlearn_core.errors import InputError

ROWS_PER_FILE = 6


def disable_single_pass(monkeypatch):
    monkeypatch.setattr("orchestration.planning.data.scan_cache._MAX_SEPARATELY_SCANNED_FILES", 1000)


def list_record_names(store):
    return {path.relative_to(store) for path in store.glob("records/*/*")}


@pytest.mark.parametrize(("key", "write"), [("webdataset", write_tar_shards), ("table", write_parquet_parts)])
def test_single_pass_stores_same_records(key, write, tmp_path, monkeypatch):
    sweep = build_sweep(key, write(tmp_path / "data", generate_image_records(), ROWS_PER_FILE))
    with monkeypatch.context() as patch:
        patch.setattr(data, "compute_features", None)  # only the scans may run the backbone
        actual = load_features_by_key(sweep, tmp_path / "one")
    disable_single_pass(monkeypatch)
    expected = load_features_by_key(sweep, tmp_path / "two")
    assert actual.keys() == expected.keys()
    for name, (label, values) in expected.items():
        assert actual[name][0] == label
        torch.testing.assert_close(actual[name][1], values, rtol=2e-3, atol=1e-4)
    assert not torch.allclose(expected["photo000"][1], expected["photo001"][1], rtol=2e-3, atol=1e-4)
    assert list_record_names(tmp_path / "one") == list_record_names(tmp_path / "two")
    assert len(list(tmp_path.glob("one/scans/*/*"))) == 10


def test_each_byte_is_fetched_once_without_shared_cache(tmp_path, bucket, s3_server, monkeypatch):
    shards = write_tar_shards(tmp_path / "data", generate_image_records(400), 40)
    sweep, size = (
        build_sweep("webdataset", upload_to_s3(shards, bucket)),
        sum(path.stat().st_size for path in shards.iterdir()),
    )
    monkeypatch.setattr("orchestration.planning.data.scan_cache.delete_other_versions", evict_shards)

    def measure_read_ratio(store):
        s3_server.sent.clear()
        assert extract_features(sweep, tmp_path / store)["complete"]
        return s3_server.sent.total() / size

    assert 1 <= measure_read_ratio("one") < 1.15
    disable_single_pass(monkeypatch)
    assert measure_read_ratio("two") > 1.5


def evict_shards(*arguments):
    """Empties the node's cache after the scans, as if other nodes had made them."""
    for path in NodeCache().list_origins():
        NodeCache().delete_path(path)
    return delete_other_versions(*arguments)


def test_interrupted_pass_resumes_and_is_removable(tmp_path, monkeypatch):
    sweep = build_sweep(
        "webdataset", write_tar_shards(tmp_path / "data", generate_image_records(), ROWS_PER_FILE)
    )
    row_counts, compute_features = [], container_scans.compute_features

    def count_rows(workspace, architecture, weights, images):
        if len(row_counts) == 1 and not resumed:
            raise KeyboardInterrupt
        row_counts.append(images.shape[0])
        return compute_features(workspace, architecture, weights, images)

    monkeypatch.setattr(container_scans, "compute_features", count_rows)
    for store in (tmp_path / "removed", tmp_path / "resumed"):
        resumed = False
        row_counts.clear()
        with pytest.raises(KeyboardInterrupt):
            extract_features(sweep, store)
        assert len(list(store.glob("scans/*/*"))) == 2
    remove_target(str(tmp_path / "removed"), str(tmp_path / "data"))
    assert not list(tmp_path.glob("removed/scans/*/*"))
    resumed = True
    monkeypatch.setattr(data, "compute_features", None)
    assert extract_features(sweep, tmp_path / "resumed")["complete"] and sum(row_counts) == 60


def test_excluded_rows_never_reach_backbone(tmp_path, monkeypatch):
    (tmp_path / "people.csv").write_text("group\nperson2\n")
    shards = write_tar_shards(tmp_path / "data", generate_image_records(), ROWS_PER_FILE)
    monkeypatch.setattr(container_scans.ScanContainersStage, "run", lambda *_: pytest.fail("it scanned"))
    caches = extract_features(
        build_sweep("webdataset", shards, exclude=str(tmp_path / "people.csv")), tmp_path / "store"
    )
    assert [cache["rows"] for cache in caches["caches"]] == [44, 12]


def test_unreadable_image_is_reported_after_single_pass(tmp_path):
    rows = generate_image_records()
    rows[20] = rows[20]._replace(content=b"")
    sweep = build_sweep("webdataset", write_tar_shards(tmp_path / "data", rows, ROWS_PER_FILE))
    with pytest.raises(InputError, match="photo020"):
        extract_features(sweep, tmp_path / "store")


def test_limit_stops_single_pass(tmp_path):
    sweep = build_sweep(
        "webdataset", write_tar_shards(tmp_path / "data", generate_image_records(), ROWS_PER_FILE)
    )
    with pytest.raises(InterruptedError, match=r"limits\.hours"):
        extract_features({**sweep, "limits": {"hours": 1e-12}}, tmp_path / "store")
    assert not list(tmp_path.glob("store/scans/*/*"))


def test_rescan_after_erasure_extracts_only_changed_shards(tmp_path, monkeypatch):
    rows = generate_image_records()
    sweep = build_sweep("webdataset", shards := write_tar_shards(tmp_path / "data", rows, ROWS_PER_FILE))
    extract_features(sweep, tmp_path / "store")
    (tmp_path / "people.csv").write_text("group\nperson14\n")
    erase_rows(str(tmp_path / "store"), str(shards), [tmp_path / "people.csv"])
    assert not list(tmp_path.glob("store/scans/*/*"))
    write_tar_shards(shards, [row for row in rows if row.group != "person14"], ROWS_PER_FILE)
    monkeypatch.setattr(container_scans.ScanContainersStage, "run", lambda *_: pytest.fail("it scanned"))
    assert extract_features(sweep, tmp_path / "store")["work"]["reused"] >= 2


def test_names_of_stored_scans_are_unchanged():
    assert TarImages(None, ("cls",)).stored_name == "TarImages(image=None, wanted=('cls',), version=1)"
    assert (
        ParquetImages("image", ("label",)).stored_name
        == "ParquetImages(image='image', kept=('label',), version=1)"
    )
