"""What a source of networks must provide."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from unlearn_core.data.images.preprocessing import IMAGENET_PREPROCESSING, ImagePreprocessing


class NetworkSource(ABC):
    """A library, or other place, that builds networks by name.

    A network is used in one of two ways. As a backbone, it loses its last layer (`split`) and starts from
    random or published weights. As a user's network, it stays whole and takes the weights of a checkpoint.

    The text of `build` and `split` is copied into the `load.py` of each model folder, which runs without
    this package. So those two may use `torch` and `nn`, and must import anything else themselves.
    """

    form: ClassVar[str]
    """How messages describe its names, such as `torchvision:NAME`."""
    gives_backbones: ClassVar[bool] = False
    """Whether its networks can be used without a checkpoint, which needs `split`."""
    takes_checkpoints: ClassVar[bool] = True
    """Whether `build` gives a whole classifier that ends in an `nn.Linear`."""
    needs_config: ClassVar[bool] = False
    """Whether a name alone does not describe its networks, so that `build` also takes `config`, a text."""
    largest_default_size: ClassVar[int] = 224
    """A backbone that is trained from scratch takes images at their own size, up to this."""
    measured_on: ClassVar[str] = "meta"
    """The device on which a backbone's shape is measured. `meta` skips the arithmetic."""

    @staticmethod
    @abstractmethod
    def build(name: str, size: int | tuple[int, int], download: bool = False) -> nn.Module:
        """Builds the whole network.

        Args:
            name: The result of `resolve_name`.
            size: The size of its input images, or 0 if it takes vectors.
            download: Whether to fetch the published weights in place of random ones. It is set only for a
                backbone for which `get_published_preprocessing` is not None.
        """

    @staticmethod
    def split(
        network: nn.Module, size: int | tuple[int, int], pretrained: bool
    ) -> tuple[nn.Module, nn.Module]:
        """Divides a network into a backbone, which gives features [B, d], and its last layer.

        Args:
            network: As `build` gave it. It may be changed in place.
            size: The size of its input images.
            pretrained: Whether the backbone must keep the shape that the published weights have.
        """
        raise NotImplementedError

    def resolve_name(self, name: str) -> str:
        """Returns the name that fixes the network and its published weights, or raises `InputError`.

        This name enters the keys of results and `model.json`, so it must always mean the same.
        """
        return name

    def get_published_preprocessing(self, name: str) -> ImagePreprocessing | None:
        """Returns the preprocessing of a network's published weights, or None if it has no such weights."""
        return None

    def get_checkpoint_preprocessing(self, name: str) -> ImagePreprocessing:
        """Returns the likely preprocessing of a checkpoint. Most keep that of the weights they began from."""
        return self.get_published_preprocessing(name) or IMAGENET_PREPROCESSING

    def get_user_module(self, name: str) -> str | None:
        """Returns the user's own module that builds the network, or None if a library does.

        Such a module is sent to the workers and enters the keys of results. Its network may take vectors.
        """
        return None
