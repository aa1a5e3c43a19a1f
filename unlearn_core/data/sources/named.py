"""Public data sets that are selected by name."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch

from unlearn_core import seeds
from unlearn_core.data.catalog import InMemoryArray, SampleTable
from unlearn_core.data.dataset_view import rank_in_class
from unlearn_core.data.io.filesystem import LocalFileSystem
from unlearn_core.data.sources import image_folder
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.errors import InputError

DatasetName = Literal["digits", "cifar10", "cifar100", "cifar-super20", "svhn", "tiny-imagenet"]

_TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
_TINY_IMAGENET_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"

# CIFAR-100's own coarse labels (Krizhevsky, 2009).
CIFAR_SUPER20 = {
    name: members.split()
    for name, members in {
        "aquatic_mammals": "beaver dolphin otter seal whale",
        "fish": "aquarium_fish flatfish ray shark trout",
        "flowers": "orchid poppy rose sunflower tulip",
        "food_containers": "bottle bowl can cup plate",
        "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
        "household_electrical_devices": "clock keyboard lamp telephone television",
        "household_furniture": "bed chair couch table wardrobe",
        "insects": "bee beetle butterfly caterpillar cockroach",
        "large_carnivores": "bear leopard lion tiger wolf",
        "large_man-made_outdoor_things": "bridge castle house road skyscraper",
        "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
        "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
        "medium_mammals": "fox porcupine possum raccoon skunk",
        "non-insect_invertebrates": "crab lobster snail spider worm",
        "people": "baby boy girl man woman",
        "reptiles": "crocodile dinosaur lizard snake turtle",
        "small_mammals": "hamster mouse rabbit shrew squirrel",
        "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
        "vehicles_1": "bicycle bus motorcycle pickup_truck train",
        "vehicles_2": "lawn_mower rocket streetcar tank tractor",
    }.items()
}


def recognises(location: DataLocation) -> bool:
    return location.filesystem is None and location.file is None and location.name in get_args(DatasetName)


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    if location.name == "digits":
        return _load_digits()
    if location.name == "svhn":
        return _load_svhn(options.downloads.expanduser())
    if location.name == "tiny-imagenet":
        return _load_tiny_imagenet(options.downloads.expanduser())
    name = "cifar100" if location.name == "cifar-super20" else location.name
    source = _load_cifar(name, options.downloads.expanduser())
    return replace(source, superclasses=CIFAR_SUPER20) if location.name == "cifar-super20" else source


def _load_digits() -> DataSource:
    """Lists scikit-learn's 1,797 digits (Alpaydin and Kaynak, 1998), with 36 of each as test data."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.repeat((digits.images * (255 / 16)).round().astype(np.uint8)[..., None], 3, axis=3)
    is_test = (rank_in_class(torch.from_numpy(digits.target), seeds.generator("digits")) < 36).numpy()
    train, test = (_build_sample_table(images[mask], digits.target[mask]) for mask in (~is_test, is_test))
    return _build_source("digits", [str(digit) for digit in range(10)], train, test, side=8)


def _load_cifar(name: str, download_directory: Path) -> DataSource:
    from torchvision.datasets import CIFAR10, CIFAR100

    dataset_class = CIFAR10 if name == "cifar10" else CIFAR100
    with _translate_download_errors(dataset_class.url, download_directory):
        splits = [dataset_class(download_directory, train=train, download=True) for train in (True, False)]
    train, test = (_build_sample_table(split.data, np.array(split.targets)) for split in splits)
    return _build_source(name, splits[0].classes, train, test, side=32)


def _load_svhn(download_directory: Path) -> DataSource:
    """Lists the cropped house numbers of Netzer et al. (2011), without the `extra` part."""
    from torchvision.datasets import SVHN

    with _translate_download_errors(SVHN.split_list["train"][0], download_directory):
        splits = [SVHN(download_directory / "svhn", split, download=True) for split in ("train", "test")]
    train, test = (_build_sample_table(split.data.transpose(0, 2, 3, 1), split.labels) for split in splits)
    return _build_source("svhn", [str(digit) for digit in range(10)], train, test, side=32)


def _load_tiny_imagenet(download_directory: Path) -> DataSource:
    """Lists Stanford's 200 classes of ImageNet at 64 pixels, which stay on disk as an image folder."""
    from torchvision.datasets.utils import download_and_extract_archive

    directory = download_directory.absolute() / "tiny-imagenet-200"
    if not directory.is_dir():
        with _translate_download_errors(_TINY_IMAGENET_URL, download_directory):
            download_directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                dir=download_directory
            ) as temporary_path:  # for an atomic rename
                download_and_extract_archive(_TINY_IMAGENET_URL, temporary_path, md5=_TINY_IMAGENET_MD5)
                Path(temporary_path, directory.name).rename(directory)
    source = image_folder.read(
        DataLocation(str(directory), filesystem=LocalFileSystem(str(directory))), ReadOptions()
    )
    return replace(source, name="tiny-imagenet")


@contextmanager
def _translate_download_errors(url: str, download_directory: Path) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download {url} to {download_directory}: {error}", code="download_failed"
        ) from error


def _build_sample_table(images: np.ndarray, labels: np.ndarray) -> SampleTable:
    rows = np.arange(len(labels))
    ids = rows.astype(str).astype(object)
    return SampleTable(InMemoryArray(images), rows, labels.astype(np.int64), ids, ids_are_row_numbers=True)


def _build_source(
    name: str, labels: list[str], train: SampleTable, test: SampleTable, side: int
) -> DataSource:
    """Describes a published data set. It never changes, so its name is its fingerprint."""
    return DataSource(
        name, labels, train, test, marks_parts=True, fingerprint=lambda: name, side=lambda: side
    )
