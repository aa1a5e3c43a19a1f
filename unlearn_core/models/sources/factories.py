"""`my_module:factory`: a user's own function that returns the network of their checkpoint."""

from torch import nn

from unlearn_core.models.sources.base import NetworkSource


class FactorySource(NetworkSource):
    form = "my_module:factory"

    @staticmethod
    def build(name: str, size: int | tuple[int, int], download: bool = False) -> nn.Module:
        import importlib

        module, _, function = name.partition(":")
        return getattr(importlib.import_module(module), function)()

    def get_user_module(self, name: str) -> str:
        return name.partition(":")[0]
