"""Only known settings, the model's class names and entries that the user names reach a new checkpoint."""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests.models.test_checkpoint_forms import IMPORT, build_state_dict, colours
from unlearn_core.errors import InputError
from unlearn_core.models.checkpoints.checkpoint_format import CheckpointFormat
from unlearn_core.models.checkpoints.entry_encoding import encode_entries
from unlearn_core.models.checkpoints.loader import load_checkpoint

CLASS_NAMES = ["red", "green", "blue"]
SETTING_NAMES = [
    "_".join(words) for words in itertools.product(["max", "min", "best", "last", "mean"], repeat=3)
]
DATA_ENTRIES = {
    "string": {"name": "alice"},
    "path": {"path": Path("alice")},
    "key": {"alice": 0.5},
    "key with a known word": {"loss_alice": 0.5},
    "integer key": {4711: 0.5},
    "list of ids": {"images": ["alice", "bob"]},
    "one id for each class": {"classes": ["alice", "bob", "carol"]},
    "ids as a class map": {"class_to_idx": {"alice": 0, "bob": 1, "carol": 2}},
    "numeric id": {"worst_sample_id": 4711},
    "numeric ids": {"best": [4711, 4712, 4713]},
    "row as a tensor": {"input": torch.tensor([4711.0, 2.0, 3.0])},
    "row as an array": {"features": np.array([4711.0, 2.0, 3.0])},
    "row as numbered scalars": {f"feature_{index}": 4711 + index for index in range(3)},
    "row as many settings": dict.fromkeys(SETTING_NAMES, 4711),
    "row as one integer": {"seed": 4711 * 10**40},
    "version": {"version": "1.0+alice"},
}


def import_entries(tmp_path, entries, keep_entries=()):
    torch.save({"state_dict": build_state_dict(), **entries}, tmp_path / "own.pt")
    return load_checkpoint(colours(), "fc", tmp_path / "own.pt", keep_entries=keep_entries).form


def get_written_entries(form, class_names=CLASS_NAMES):
    content = CheckpointFormat.model_validate_json(form.model_dump_json()).build_content("", {}, class_names)
    assert content.pop("state_dict") == {}
    return content


@pytest.mark.parametrize("is_stored", [False, True], ids=["checkpoint", "earlier release"])
@pytest.mark.parametrize("is_nested", [False, True], ids=["top level", "nested"])
@pytest.mark.parametrize("case", DATA_ENTRIES)
def test_data_entries_are_dropped_from_all_outputs(tmp_path, case, is_nested, is_stored):
    entries = {"hparams": DATA_ENTRIES[case]} if is_nested else DATA_ENTRIES[case]
    if is_stored:
        form = CheckpointFormat(wrapper=["state_dict"], entries=encode_entries({"state_dict": {}, **entries}))
    else:
        form = import_entries(tmp_path, entries)
    notes = form.describe_dropped_entries(CLASS_NAMES)
    assert notes and get_written_entries(form) in ({}, {"hparams": {}})
    text = form.model_dump_json() + json.dumps(notes)
    assert "alice" not in text and "4711" not in text


def test_settings_and_class_names_are_kept(tmp_path):
    entries = {
        "epoch": 3,
        "best_acc1": 0.9,
        "arch": "resnet18",
        "pytorch-lightning_version": "2.5.0.post0",
        "hparams_name": "kwargs",
        "args": argparse.Namespace(numClasses=3, hidden_dims=[64, 32], classes=tuple(CLASS_NAMES)),
        "class_names": CLASS_NAMES,
        "class_to_idx": {"red": 0, "green": 1, "blue": 2},
        "id2label": {"0": "red", "1": "green", "2": "blue"},
        "names": dict(enumerate(CLASS_NAMES)),
    }
    form = import_entries(tmp_path, entries)
    assert get_written_entries(form) == entries and not form.describe_dropped_entries(CLASS_NAMES)
    assert "class_names" not in get_written_entries(form, CLASS_NAMES[::-1])
    assert not {"keep_entries", "dropped_entries"} & form.model_dump().keys()


def test_named_entries_are_kept_without_filtering(tmp_path):
    entries = {"author": "alice", "lab": {"sites": list(range(99)), "patient": "bob"}, "other": "carol"}
    form = import_entries(tmp_path, entries, ["author", "lab.sites"])
    assert get_written_entries(form) == {"author": "alice", "lab": {"sites": list(range(99))}}
    assert form.keep_entries == ["author", "lab.sites"]
    with pytest.raises(InputError, match="unknown entry 'autor'; the nearest is 'author'"):
        import_entries(tmp_path, entries, ["autor"])
    with pytest.raises(InputError, match="cannot keep the entry 'window'"):
        import_entries(tmp_path, {"window": slice(1, 2)}, ["window"])


def test_safetensors_metadata_is_dropped(command):
    save_file(build_state_dict(), "own.pt", metadata={"hardest": "alice"})
    command(*IMPORT)
    for name in ("model", "checkpoint"):
        with safe_open(f"model/{name}.safetensors", "pt") as file:
            assert not file.metadata()


def test_import_keeps_each_entry_named_by_keep_entry(command):
    torch.save(
        {"state_dict": build_state_dict(), "author": "alice", "lab": "north", "patient": "bob"}, "own.pt"
    )
    command(*IMPORT, "--keep-entry=author", "--keep-entry=lab", "--out=kept")
    assert torch.load("kept/checkpoint.pt").keys() == {"state_dict", "author", "lab"}
