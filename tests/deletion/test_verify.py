"""`unlearn verify`, and the permissions of a model directory."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tests.support.released import unpack_released

from .tables import export_ridge_model, write_list, write_table


@pytest.fixture
def chain(command, imported):
    command("forget", "model", "--data=cat.npz", "--classes=cat", "--out=first")
    command("forget", "first", "--data=dog.npz", "--classes=dog", "--out=second")


def get_verify_problems(command, *arguments):
    return " ".join(command("verify", *arguments, "--json", code=1).json["problems"])


def test_chain_verifies_back_to_source_checkpoint(command, chain):
    shutil.rmtree("model")
    Path("second/__pycache__").mkdir()
    Path("second/__pycache__/load.pyc").touch()
    report = command("verify", "second", "--source=layer.pt", "--json").json
    source_digest = hashlib.sha256(Path("layer.pt").read_bytes()).hexdigest()
    assert (report["ok"], report["receipts"], report["unchecked"], report["source_sha256"]) == (
        True,
        3,
        [],
        source_digest,
    )
    assert source_digest in Path("second/receipt.txt").read_text()
    assert "does not descend from" in get_verify_problems(command, "second", "--source=first/checkpoint.pt")


def test_modification_of_any_file_is_detected(command, chain):
    files = [path for path in Path("second").rglob("*") if path.is_file() and path.name != "model.json"]
    assert len(files) == 11
    for path in files:
        content = path.read_bytes()
        path.unlink()
        assert f"{path} is missing" in get_verify_problems(command, "second")
        path.write_bytes(content + b" ")
        assert f"{path} has changed" in get_verify_problems(command, "second")
        path.write_bytes(content)
    shutil.copy("layer.pt", "second/backup.pt")
    assert "backup.pt was added" in get_verify_problems(command, "second")


def test_restored_original_weights_are_detected(command, chain):
    shutil.copy("model/checkpoint.pt", "second")
    assert (
        "checkpoint.pt has changed"
        in command("forget", "second", "--data=ant.npz", "--classes=ant", "--out=x", code=2).err
    )
    card = json.loads(Path("second/model.json").read_text())
    card["sha256"]["checkpoint.pt"] = hashlib.sha256(Path("model/checkpoint.pt").read_bytes()).hexdigest()
    Path("second/model.json").write_text(json.dumps(card))
    assert "checkpoint.pt is not the one that receipt.json was written for" in get_verify_problems(
        command, "second"
    )


def test_modified_metadata_is_detected(command, chain):
    card = Path("second/model.json")
    card.write_text(card.read_text().replace('"exact": false', '"exact": true'))
    assert "model.json is not the one" in get_verify_problems(command, "second")


def test_entire_ledger_is_verified(command):
    row = export_ridge_model(write_table("t.parquet"))[0]
    command("forget", "model", "--data=t.parquet", f"--ids={write_list('list.csv', 'id', row)}", "--out=new")
    command("verify", "new")
    content = Path("new/ledger.npy").read_bytes()
    Path("new/ledger.npy").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "ledger.npy has changed" in get_verify_problems(command, "new")


def test_first_release_directories_verify_partially(command, tmp_path):
    models = unpack_released(tmp_path) / "models"
    for directory in models.iterdir():
        assert "load.py" in command("verify", directory, "--json").json["unchecked"]
    command("verify", models / "without-red", f"--source={models.parent}/tiny.pt")
    shutil.copy(models / "imported/checkpoint.pt", models / "without-red")
    assert "checkpoint.pt has changed" in get_verify_problems(command, models / "without-red")
    shutil.copy(models / "imported/receipt.json", models / "ridge-without-users/earlier-receipts/0001.json")
    assert "does not follow from" in get_verify_problems(command, models / "ridge-without-users")


def test_directory_is_private_unless_parent_is_setgid(command, imported):
    Path("team").mkdir()
    Path("team").chmod(0o2770)
    command("forget", "model", "--data=cat.npz", "--classes=cat", "--out=team/new")
    assert imported.stat().st_mode & 0o777 == 0o700 and Path("team/new").stat().st_mode & 0o050 == 0o050
