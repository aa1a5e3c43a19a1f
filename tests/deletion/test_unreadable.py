"""Images that cannot be used give exit code 2 in every command."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.support.images import write_colour_images
from tests.support.serving import IMPORT_OPTIONS, build_network
from tests.support.sweeps import run_sweep_in_process
from unlearn_core.errors import InputError

COMMANDS = (
    ("forget", "model", "--data=images", "--classes=1", "--check=images", "--out=new"),
    ("forget", "model", "--data=images", "--classes=1", "--retain=images", "--out=new"),
    ("audit", "model", "model", "--data=images", "--classes=1"),
)


@pytest.fixture
def images(command):
    torch.save(build_network().state_dict(), "own.pt")
    command("import", "own.pt", *IMPORT_OPTIONS, "--out=model")
    return write_colour_images(Path("images").resolve(), names="012")


def run_sweep(images, **data_options):
    sweep = {
        "name": "unreadable",
        "data": {"folder": str(images), **data_options},
        "model": {"backbone": "small-cnn", "train": {"epochs": 1}},
        "forget": [{"classes": [1]}],
        "methods": ["drop-output"],
        "audits": [],
    }
    return run_sweep_in_process(sweep, "store")


def test_extreme_aspect_ratio_is_unreadable(command, images):
    Image.new("1", (80_000_000, 1)).save(images / "train/1/line.png")
    expected = "line.png is not a readable image: its aspect ratio exceeds"
    for arguments in COMMANDS:
        assert expected in command(*arguments, code=2).err
    with pytest.raises(InputError, match=expected):
        run_sweep(images)
    assert "line.png" in str(run_sweep(images, skip_unreadable=True).plan.dataset_resolver.warnings)


@pytest.mark.parametrize("pattern", ["*/*/*", "train/*/*", "test/*/*"])
def test_split_with_no_readable_image_is_rejected(command, images, pattern):
    for path in images.glob(pattern):
        path.write_text(str(path))
    for arguments in COMMANDS:
        message = command(*arguments, "--skip-unreadable", code=2).err
        assert "all_images_unreadable" in message and "--skip-unreadable" not in message
    for skip_unreadable in (False, True):
        with pytest.raises(InputError, match="format is not recognised"):
            run_sweep(images, skip_unreadable=skip_unreadable)
