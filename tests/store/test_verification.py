"""`store verify` detects corruption, with no false positives."""

import pytest
import torch

from orchestration.store.backends.node_cache import NodeCache
from orchestration.store.records import Store
from orchestration.store.verification import verify_store
from tests.store.traces import run_store_command
from tests.support.sweeps import run_sweep_in_process


def test_verify_detects_corruption_and_repair_allows_recompute(sweep, tmp_path):
    sweep["search"] = {**sweep["search"], "race": False}
    run_sweep_in_process(sweep, tmp_path)
    assert run_store_command(tmp_path, "verify") == (
        0,
        {"schema": 1, "records": 40, "damaged": [], "repaired": False},
    )
    next((tmp_path / "records/trial").iterdir()).write_text("{")
    next((tmp_path / "tensors/unlearned").iterdir()).write_text("cut")
    code, report = run_store_command(tmp_path, "verify")
    assert (code, sorted(entry["key"].split("/")[0] for entry in report["damaged"])) == (
        1,
        ["trial", "unlearned"],
    )
    assert (
        "2 of 40 records are damaged" in run_store_command(tmp_path, "verify", "--repair", as_json=False)[1]
    )
    assert len(run_sweep_in_process(sweep, tmp_path).computed) == 1, (
        "unlearned weights are made again only when needed"
    )
    assert run_store_command(tmp_path, "verify")[0] == 0


def test_repeated_cache_eviction_is_not_corruption(bucket, monkeypatch):
    store, get, evictions = Store(bucket), NodeCache.get, []
    store.create()
    store.put("kind/key", {}, {}, {"x": torch.ones(4)})

    def get_then_evict(cache, uri, download):
        path = get(cache, uri, download)
        if evictions:
            evictions.pop()
            cache.evict(uri)
        return path

    monkeypatch.setattr(NodeCache, "get", get_then_evict)
    evictions[:] = range(3)
    assert store.load_tensors("kind/key")["x"].tolist() == [1] * 4
    evictions[:] = range(3)
    assert verify_store(bucket, repair=True)["damaged"] == []
    evictions[:] = range(100)
    with pytest.raises(OSError, match="raise UNLEARN_CACHE_GB"):
        store.load_tensors("kind/key")
    assert store.get("kind/key") == {}
