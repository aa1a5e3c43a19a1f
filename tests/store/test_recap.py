"""The result cache speeds up a resume, and never replaces a deleted or modified record."""

import os
import time
from collections import Counter

import pytest

from orchestration.store import result_cache
from orchestration.store.backends import s3
from orchestration.store.records import Store
from orchestration.store.result_cache import ResultCache
from orchestration.store.sweeps import SweepDirectory
from tests.store.traces import (
    build_ridge_sweep,
    generate_grouped_table,
    populate_store,
    run_store_command,
    write_list,
    write_table,
)

RESULTS = {f"trial/{number}": {"score": number / 7, "text": "a b\nc"} for number in range(9)}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(result_cache, "RESULTS_PER_PART", 4)


def open_result_cache(location, writable=True):
    return ResultCache(SweepDirectory(Store(location, writable), "sweep"))


def populate_cached_store(location):
    store = Store(location)
    for key, result in RESULTS.items():
        store.put(key, {}, result)
    assert open_result_cache(location).get_many([*RESULTS, "trial/missing"]) == RESULTS
    return store


def test_s3_reads_only_uncached_results_individually(bucket):
    populate_cached_store(bucket)
    requests = Counter()

    def count_request(model, **_):
        requests[model.name] += 1

    s3.get_client().meta.events.register("before-call.s3", count_request)
    try:
        assert open_result_cache(bucket).get_many(list(RESULTS)) == RESULTS
    finally:
        s3.get_client().meta.events.unregister("before-call.s3", count_request)
    assert requests == {"ListObjectsV2": 2, "GetObject": 2 + 1}


def test_deleted_or_rewritten_record_invalidates_cache_entry(tmp_path):
    store = populate_cached_store(tmp_path)
    store.blobs.delete("records/trial/0.json")
    store.blobs.delete("records/trial/1.json")
    store.put("trial/1", {}, {"score": -1})
    store.blobs.write("records/trial/2.json", b"damaged")
    for index in (1, 2):
        os.utime(tmp_path / f"records/trial/{index}.json", (time.time() + 10,) * 2)
    for _ in range(2):
        results = open_result_cache(tmp_path).get_many([f"trial/{index}" for index in range(4)])
        assert results == {"trial/1": {"score": -1}, "trial/3": RESULTS["trial/3"]}


def test_cache_entry_timestamp_is_read_time(tmp_path, monkeypatch):
    store, stale_cache = Store(tmp_path), open_result_cache(tmp_path)
    for key, result in RESULTS.items():
        store.put(key, {}, result)
    with monkeypatch.context() as patcher:
        stale_time = time.monotonic() - 60
        patcher.setattr(time, "monotonic", lambda: stale_time)
        stale_cache.add_results({"trial/0": {"score": "since replaced"}})
    stale_cache.get_many(list(RESULTS)[1:])
    assert open_result_cache(tmp_path).get_many(list(RESULTS)) == RESULTS


@pytest.mark.parametrize("corrupt", [lambda part: part[:-9], lambda part: part[:30] + b"xx" + part[32:]])
def test_corrupt_cache_part_is_ignored(tmp_path, corrupt):
    populate_cached_store(tmp_path)
    for part in (parts := list(tmp_path.glob("sweeps/sweep/recap/*"))):
        part.write_bytes(corrupt(part.read_bytes()))
    assert len(parts) == 2 and open_result_cache(tmp_path).get_many(list(RESULTS)) == RESULTS


def test_read_only_cache_writes_nothing(tmp_path):
    store = Store(tmp_path)
    for key, result in RESULTS.items():
        store.put(key, {}, result)
    assert open_result_cache(tmp_path, writable=False).get_many(list(RESULTS)) == RESULTS
    assert not (tmp_path / "sweeps").exists()


def test_repeated_misses_switch_to_one_listing(tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "_MISSES_BEFORE_LISTING", 2)
    (store := Store(tmp_path)).put("trial/old", {}, {"score": 1})
    reader = open_result_cache(tmp_path)
    assert reader.get_many(["trial/a", "trial/b"]) == {}
    for key in ("trial/own", "trial/of-another-driver", "final/unlisted"):
        store.put(key, {}, {"score": 1})
    reader.mark_stored(["trial/own"])
    results = reader.get_many(["trial/old", "trial/own", "trial/of-another-driver", "final/unlisted"])
    assert set(results) == {"trial/old", "trial/own", "final/unlisted"}


@pytest.mark.usefixtures("quick_database")
def test_erasure_clears_cache_of_surviving_sweep(tmp_path):
    store, source = tmp_path / "store", write_table(tmp_path / "mine.parquet", generate_grouped_table(1))
    populate_store(build_ridge_sweep("mine", source), store)
    populate_store(
        build_ridge_sweep("other", write_table(tmp_path / "other.parquet", generate_grouped_table(2))), store
    )
    ResultCache(SweepDirectory(Store(store), "other")).add_results(
        RESULTS
    )  # as if from data that it used before
    assert list(store.glob("sweeps/other/recap/*"))
    run_store_command(
        store, "erase", source, "--ids", write_list(tmp_path / "ids.csv", "id", "photo-1-00020")
    )
    assert (store / "sweeps/other/manifest.json").exists() and not list(store.glob("sweeps/*/recap/*"))


def test_computed_result_is_not_reread_unless_mutable(tmp_path):
    reader = open_result_cache(tmp_path)
    reader.add_computed({"trial/a": {"score": 1}, "model/a": {"seconds": 1}}, mutable_keys={"model/a"})
    assert reader.get_many(["trial/a", "model/a"]) == {"trial/a": {"score": 1}}, "the store holds neither"
