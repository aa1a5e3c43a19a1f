"""`small-cnn`: a backbone of four convolutions that trains quickly on a CPU."""

from torch import nn

from unlearn_core.models.sources.base import NetworkSource


class SmallCnnSource(NetworkSource):
    form = "small-cnn"
    gives_backbones = True
    takes_checkpoints = False
    largest_default_size = 64
    measured_on = "cpu"  # the first use of the meta device imports a second's worth of modules

    @staticmethod
    def build(name: str, size: int | tuple[int, int], download: bool = False) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs, pools in ((3, 16, True), (16, 48, True), (48, 96, True), (96, 128, False)):
            layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
            if pools:  # before batch norm, which then has a quarter of the work
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    @staticmethod
    def split(
        network: nn.Module, size: int | tuple[int, int], pretrained: bool
    ) -> tuple[nn.Module, nn.Module]:
        return network, nn.Identity()
