"""The contract that local and S3 stores share."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from orchestration.store.checkpoints import BlobCheckpointStore
from orchestration.store.records import DamagedRecordError, Store
from tests.support.sweeps import run_sweep_in_process, strip_timings
from unlearn_core import InputError
from unlearn_core.training.checkpointer import TrainingCheckpoint


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    instance = Store(tmp_path / "store" if request.param == "folder" else request.getfixturevalue("bucket"))
    instance.check()
    instance.create()
    return instance


def test_blobs(store):
    blobs = store.blobs
    assert blobs.read("a/é ?#.txt") is None and blobs.fetch("a/absent") is None
    assert blobs.create("a/é ?#.txt", b"first") and not blobs.create("a/é ?#.txt", b"second")
    assert blobs.read("a/é ?#.txt") == b"first"
    blobs.write("a/b/c", b"1")
    blobs.write("a/b/c", b"22")
    blobs.write("ab", b"beside, not below")
    assert list(blobs.list_sizes("a")) == [("a/b/c", 2), ("a/é ?#.txt", 5)]
    for _ in range(2):
        blobs.delete("a/b/c")
    assert list(blobs.list_sizes("a/b")) == []


def test_concurrent_writers_all_get_first_record(store):
    def put_record(writer_index):
        return Store(store.location).put(
            "kind/key", {}, {"by": writer_index}, {"x": torch.tensor([writer_index])}
        )

    with ThreadPoolExecutor(6) as pool:
        (winner,) = {result["by"] for result in pool.map(put_record, range(6))}
    assert store.load_tensors("kind/key")["x"].item() == winner
    assert len(list(store.blobs.list_sizes("tensors"))) == 1


def test_large_file_round_trips_across_nodes(store, monkeypatch, tmp_path):
    tensors = {
        "x": torch.rand(5_000_000),
        "strided": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }
    store.put("kind/key", {}, {}, tensors)
    monkeypatch.setenv("UNLEARN_CACHE_DIR", str(tmp_path / "another node"))
    torch.testing.assert_close(
        Store(store.location).load_tensors("kind/key"), tensors, rtol=0, atol=0, check_stride=False
    )


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-9], lambda content: content.replace(b"7", b"8")]
)
def test_corrupt_record_is_quarantined(store, corrupt):
    store.put("kind/key", {}, {"value": 7})
    store.blobs.write("records/kind/key.json", corrupt(store.blobs.read("records/kind/key.json")))
    assert Store(store.location, writable=False).get("kind/key") is None
    assert store.blobs.read("damaged/kind/key.json") is None
    assert store.put("kind/key", {}, {"value": 7}) == store.get("kind/key") == {"value": 7}
    assert store.blobs.read("damaged/kind/key.json") is not None


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-1], lambda content: content[:-1] + b"\1", None]
)
def test_corrupt_or_missing_file_invalidates_record(store, corrupt, monkeypatch, tmp_path):
    store.put("kind/key", {}, {}, {"x": torch.ones(4)})
    name = store.get_record("kind/key")["tensors"]["name"]
    store.blobs.write(name, corrupt(store.blobs.read(name))) if corrupt else store.blobs.delete(name)
    monkeypatch.setenv("UNLEARN_CACHE_DIR", str(tmp_path / "another node"))
    with pytest.raises(DamagedRecordError, match="kind/key"):
        Store(store.location).load_tensors("kind/key")
    assert store.get("kind/key") is None


def test_corrupt_checkpoint_is_ignored(store):
    checkpoints = BlobCheckpointStore(store, "model/key")
    checkpoints.save(TrainingCheckpoint(3, 1.5, {"points": ["a\nb"]}, {"w": torch.ones(2)}))
    assert (checkpoints.load_latest().passes, checkpoints.load_latest().notes) == (3, {"points": ["a\nb"]})
    store.blobs.write("checkpoints/model/key", store.blobs.read("checkpoints/model/key")[:-1])
    assert checkpoints.load_latest() is None


def test_newer_format_is_rejected(store):
    store.blobs.write("format.json", json.dumps({"format": 99}).encode())
    with pytest.raises(InputError, match="has format 99"):
        store.check()


def test_sweep_resumes_with_same_rows(store, sweep, tmp_path):
    run_sweep_in_process(sweep, store.location, stop_after=12)
    assert strip_timings(run_sweep_in_process(sweep, store.location).rows) == strip_timings(
        run_sweep_in_process(sweep, tmp_path / "reference").rows
    )
    assert not run_sweep_in_process(sweep, store.location).computed
