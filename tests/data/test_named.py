import hashlib
import pickle
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from zipfile import ZipFile

import numpy as np
import pytest
from scipy.io import savemat
from torchvision.datasets import cifar, svhn

from tests.support.image_tables import encode_array
from unlearn_core import InputError
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.sources import DataLocation, ReadOptions, named, open_source
from unlearn_core.data.sources.base import build_catalog
from unlearn_core.data.sources.named import CIFAR_SUPER20

FINE_LABELS = sorted(name for members in CIFAR_SUPER20.values() for name in members)


def open_named_dataset(name, downloads):
    return build_catalog(open_source(DataLocation(name), ReadOptions(downloads=downloads)))


def test_digits(tmp_path):
    digits = open_named_dataset("digits", tmp_path)
    assert (len(digits.train), len(digits.test), digits.side) == (1437, 360, 8)
    assert np.bincount(digits.test.labels).tolist() == [36] * 10


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Files in CIFAR's own format. Each image's red channel holds its label."""
    for dataset, names, key in (
        (cifar.CIFAR10, list("abcdefghij"), "labels"),
        (cifar.CIFAR100, FINE_LABELS, "fine_labels"),
    ):
        (directory := tmp_path / dataset.base_folder).mkdir()
        labels = list(reversed(range(len(names))))
        images = np.zeros((len(labels), 3072), np.uint8)
        images[:, :1024] = np.array(labels)[:, None]
        for file, _ in dataset.train_list + dataset.test_list:
            (directory / file).write_bytes(pickle.dumps({"data": images, key: labels}))
        (directory / dataset.meta["filename"]).write_bytes(pickle.dumps({dataset.meta["key"]: names}))
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "classes", "rows"), [("cifar10", 10, 50), ("cifar100", 100, 100), ("cifar-super20", 20, 100)]
)
def test_cifar_loads_through_torchvision(downloads, name, classes, rows):
    catalog = open_named_dataset(name, downloads)
    images, _ = catalog.train.shards[0].read(None)
    assert (len(catalog.classes), images.shape) == (classes, (rows, 32, 32, 3))
    assert images[:, 5, 5, 0].tolist() == catalog.train.labels.tolist()
    if name == "cifar-super20":
        assert len(set(FINE_LABELS)) == 100
        assert (
            catalog.classes[catalog.get_targets(catalog.train)[FINE_LABELS.index("rocket")]] == "vehicles_2"
        )


def test_failed_download_raises_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(cifar.CIFAR10, "url", "http://127.0.0.1:9/cifar.tar.gz")
    with pytest.raises(InputError, match="download_failed"):
        open_named_dataset("cifar10", tmp_path)


def test_svhn_maps_label_10_to_zero(tmp_path, monkeypatch):
    images = np.zeros((32, 32, 3, 2), np.uint8)
    images[1, 2, 0] = [70, 100]
    (tmp_path / "svhn").mkdir()
    for split in ("train", "test"):
        savemat(tmp_path / "svhn" / f"{split}_32x32.mat", {"X": images, "y": [[7], [10]]})
    monkeypatch.setattr(svhn, "check_integrity", lambda *_: True)
    monkeypatch.setattr(svhn, "download_url", lambda *_: None)
    catalog = open_named_dataset("svhn", tmp_path)
    assert [catalog.classes[label] for label in catalog.train.labels] == ["0", "7"]
    assert catalog.train.shards[0].read(None)[0][:, 1, 2, 0].tolist() == [100, 70]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of an HTTP server for `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_tiny_imagenet_is_verified_extracted_and_read(tmp_path, served, monkeypatch):
    def encode_grey_image(level):
        return encode_array(np.full((8, 8, 3), level, np.uint8))

    files = {
        "train/n01/images/n01_0.JPEG": encode_grey_image(1),
        "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t0\t7\t7\n",
        "train/n02/images/n02_0.JPEG": encode_grey_image(2),
        "val/images/val_0.JPEG": encode_grey_image(20),
        "val/images/val_1.JPEG": encode_grey_image(10),
        "val/val_annotations.txt": "val_1.JPEG\tn01\t0\t0\t7\t7\nval_0.JPEG\tn02\t0\t0\t7\t7\n",
        "test/images/test_0.JPEG": encode_grey_image(0),
        "wnids.txt": "n02\nn01\n",
    }
    with ZipFile(archive := tmp_path / "tiny.zip", "w") as zipped:
        for name, content in files.items():
            zipped.writestr(f"tiny-imagenet-200/{name}", content)
    monkeypatch.setattr(named, "_TINY_IMAGENET_URL", f"{served}/tiny.zip")
    with pytest.raises(InputError, match="download_failed"):
        open_named_dataset("tiny-imagenet", tmp_path / "downloads")
    assert not list((tmp_path / "downloads").iterdir())

    monkeypatch.setattr(named, "_TINY_IMAGENET_MD5", hashlib.md5(archive.read_bytes()).hexdigest())
    catalog = open_named_dataset("tiny-imagenet", tmp_path / "downloads")
    assert (catalog.classes, len(catalog.train), catalog.test.labels.tolist()) == (["n01", "n02"], 2, [0, 1])
    assert catalog.test.shards[0].read(ImagePreprocessing(size=8))[0][:, 0, 0, 0].tolist() == [10, 20]
