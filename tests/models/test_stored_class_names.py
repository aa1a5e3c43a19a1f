"""A checkpoint's own class map names the outputs, and a TorchScript file is refused with its remedy."""

import zipfile
from pathlib import Path

import pytest
import torch

from tests.support.serving import IMPORT_OPTIONS, build_network
from unlearn_core.model_directory.metadata import read_metadata

NAMES, INDICES = list("jihgfedcba"), list("0123456789")


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"class_to_idx": {name: NAMES.index(name) for name in sorted(NAMES)}}, NAMES),
        ({"meta": {"class_names": NAMES}, "idx_to_class": dict(enumerate(NAMES))}, NAMES),
        ({"classes": NAMES, "class_names": sorted(NAMES)}, INDICES),
        ({"classes": NAMES[:9]}, INDICES),
        ({"ids": NAMES, "labels": NAMES}, INDICES),
    ],
)
def test_only_unambiguous_class_map_names_outputs(command, entries, expected):
    torch.save({"state_dict": build_network().state_dict(), **entries}, "model.pt")
    command("import", "model.pt", *IMPORT_OPTIONS, "--out=model")
    assert read_metadata(Path("model")).classes == expected


def test_torchscript_archive_is_refused(command):
    torch.save(build_network().state_dict(), "model.pt")
    with zipfile.ZipFile("model.pt", "a") as archive:  # the member by which torch recognises TorchScript
        archive.writestr("model/constants.pkl", b"")
    assert "torchscript_file" in command("import", "model.pt", *IMPORT_OPTIONS, "--out=model", code=2).err
