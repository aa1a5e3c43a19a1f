from collections.abc import Callable, Iterator
from functools import cache

import pytest
import torch
from torch import Tensor

from .model_fixtures import ModelFixture, build_features_fixture, build_network_fixture, load_digit_tensors


@pytest.fixture(autouse=True, scope="package")
def one_thread() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def digit_images() -> tuple[Tensor, Tensor]:
    return load_digit_tensors()


@pytest.fixture(scope="session")
def features(digit_images) -> Callable[[str], ModelFixture]:
    """By head: a neck, projection and head on cached features."""
    return cache(lambda head: build_features_fixture(head, *digit_images))


@pytest.fixture(scope="session")
def network(digit_images) -> Callable[[str], ModelFixture]:
    """By head: `small-cnn`."""
    return cache(lambda head: build_network_fixture(head, *digit_images))
