"""`torchvision:NAME`: a classifier of torchvision, as the network of a user's checkpoint."""

from torch import nn

from unlearn_core.data.images.preprocessing import ImagePreprocessing, compute_crop_fraction
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.models.sources.base import NetworkSource


class TorchvisionSource(NetworkSource):
    form = "torchvision:NAME"

    @staticmethod
    def build(name: str, size: int | tuple[int, int], download: bool = False) -> nn.Module:
        from torchvision import models

        model = name.removeprefix("torchvision:")
        if model.startswith("vit_"):  # its position embedding depends on the size
            return models.get_model(model, image_size=size)
        if model in ("googlenet", "inception_v3"):  # whose default draws take many seconds
            return models.get_model(model, init_weights=False)
        return models.get_model(model)

    def resolve_name(self, name: str) -> str:
        from torchvision import models

        model, classifiers = name.removeprefix("torchvision:"), models.list_models(models)
        if model not in classifiers:
            raise build_unknown_name_error("torchvision model", model, classifiers)
        if model.startswith("mnasnet"):
            raise InputError(
                f"{name} loads only with metadata that no stored form of its weights keeps",
                code="unsupported_network",
            )
        return name

    def get_checkpoint_preprocessing(self, name: str) -> ImagePreprocessing:
        """Returns the preprocessing of the first published weights of the model `name`."""
        from torchvision import models

        published = next(iter(models.get_model_weights(name.removeprefix("torchvision:")))).transforms()
        (size,), (resized,) = published.crop_size, published.resize_size
        return ImagePreprocessing(
            size=size,
            crop=compute_crop_fraction(size, resized),
            interpolation=published.interpolation.value,
            mean=tuple(published.mean),
            std=tuple(published.std),
        )
