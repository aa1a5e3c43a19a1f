"""Any model of timm, as a backbone or as the network of a user's checkpoint."""

from typing import cast

from torch import nn

from unlearn_core.data.images.preprocessing import CropMode, ImagePreprocessing
from unlearn_core.errors import build_unknown_name_error
from unlearn_core.models.sources.base import NetworkSource
from unlearn_core.models.sources.small_cnn import SmallCnnSource

SHORT_NAMES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "vit-b16": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
"""Each is pinned to one set of ImageNet-1k weights, whatever timm's default becomes."""


class TimmSource(NetworkSource):
    form = "a timm name"
    gives_backbones = True

    @staticmethod
    def build(name: str, size: int | tuple[int, int], download: bool = False) -> nn.Module:
        import timm

        config = timm.get_pretrained_cfg(name)
        if config and config.fixed_input_size:
            return timm.create_model(name, pretrained=download, img_size=size)
        return timm.create_model(name, pretrained=download)

    @staticmethod
    def split(
        network: nn.Module, size: int | tuple[int, int], pretrained: bool
    ) -> tuple[nn.Module, nn.Module]:
        import timm

        last_layer = network.get_classifier()  # type: ignore[operator]
        network.reset_classifier(0)  # type: ignore[operator]
        long_side = size if isinstance(size, int) else max(size)
        if isinstance(network, timm.models.ResNet) and long_side <= 64 and not pretrained:
            # The ImageNet stem would shrink a 32-pixel image to 8 before the first block.
            channels = len(network.get_parameter("bn1.weight"))
            network.add_module("conv1", nn.Conv2d(3, channels, 3, padding=1, bias=False))
            network.add_module("maxpool", nn.Identity())
        return network, last_layer

    def resolve_name(self, name: str) -> str:
        """Returns the timm name with its tag, which fixes the weights and their preprocessing."""
        if name in SHORT_NAMES:
            return SHORT_NAMES[name]
        import timm

        architecture, _, tag = name.partition(".")
        if not timm.is_model(architecture):
            raise build_unknown_name_error(
                "backbone", name, [SmallCnnSource.form, *SHORT_NAMES, *timm.list_models()]
            )
        if tag:
            tagged_names = timm.list_models(f"{architecture}.*", include_tags=True)
            if name not in tagged_names:
                raise build_unknown_name_error("backbone", name, tagged_names)
            return name
        config = timm.get_pretrained_cfg(name)
        return f"{name}.{config.tag}" if config and config.tag else name

    def get_published_preprocessing(self, name: str) -> ImagePreprocessing | None:
        import timm

        config = timm.get_pretrained_cfg(name)
        if config is None or not config.has_weights:
            return None
        return ImagePreprocessing(
            size=config.input_size[-1],
            crop=config.crop_pct,
            crop_mode=cast(CropMode, config.crop_mode),
            interpolation="bicubic" if config.interpolation == "bicubic" else "bilinear",
            mean=tuple(map(float, config.mean)),
            std=tuple(map(float, config.std)),
        )
