"""Common modifications of a library's network, inferred from the shapes in a user's checkpoint."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn

from unlearn_core.models.checkpoints.checkpoint_format import Weights
from unlearn_core.options import Options

_AUXILIARY_LAYER_NAMES = ("AuxLogits", "aux1", "aux2")
"""The auxiliary classifiers of Inception and GoogLeNet, which only training uses."""
_RESNET_LAYER_NAMES = {"conv1", "bn1", "maxpool", "layer4", "fc"}


class Alteration(Options):
    """One change to one layer."""

    layer: str
    kind: Literal["one channel", "cifar stem", "outputs", "Identity", "Linear", "Sequential"]
    """The kind of change. The last three are classes of `torch.nn`."""
    arguments: Annotated[tuple[int, ...], Field(strict=False)] = ()


Alterations = Annotated[tuple[Alteration, ...], Field(strict=False)]


# The text of this function is copied into `load.py`.
def alter_as_stored(network: nn.Module, alterations: list[dict[str, Any]]) -> None:
    """Applies the serialized `alterations` to a library's `network`, in place."""
    for alteration in alterations:
        name, kind = alteration["layer"], alteration["kind"]
        if kind == "one channel":
            conv: Any = network.get_submodule(name)
            conv.in_channels, conv.weight = 1, nn.Parameter(conv.weight.detach().sum(1, keepdim=True))
        elif kind == "outputs":
            layer, (output_count,) = network.get_submodule(name), alteration["arguments"]
            for key, values in list(layer.named_parameters()):
                setattr(layer, key, nn.Parameter(values.new_zeros(output_count, *values.shape[1:])))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", output_count)
        elif kind == "cifar stem":
            network.set_submodule(name, nn.Conv2d(3, alteration["arguments"][0], 3, padding=1, bias=False))
            network.set_submodule("maxpool", nn.Identity())
        else:
            network.set_submodule(name, getattr(nn, kind)(*alteration["arguments"]))


def apply_alterations(network: nn.Module, alterations: Sequence[Alteration]) -> nn.Module:
    """Applies `alterations` to `network` in place, and returns it."""
    alter_as_stored(network, [alteration.model_dump() for alteration in alterations])
    return network


def get_layer_aliases(network: nn.Module) -> dict[str, str]:
    """Maps layer names of a widely copied implementation to those that `network` uses."""
    return {"shortcut": "downsample", "linear": "fc"} if _is_resnet(network) else {}


def find_alterations(
    network: nn.Module, last_layer_name: str | None, weights: Weights
) -> tuple[list[Alteration], str | None]:
    """Returns the alterations that `weights` require, and the name of the last layer after them.

    Args:
        network: As its library builds it.
        last_layer_name: The name of its last linear layer, if one gives its scores.
        weights: A checkpoint's, under the network's keys where it has them.
    """
    if last_layer_name is None:
        head_alterations = list(_find_output_alterations(network, weights))
    else:
        head_alterations, last_layer_name = _find_head_alterations(network, last_layer_name, weights)
    return [
        *_find_stem_alterations(network, weights),
        *_find_auxiliary_alterations(network, weights),
        *head_alterations,
    ], last_layer_name


def has_auxiliary_classifiers(network: nn.Module) -> bool:
    return any(name in _AUXILIARY_LAYER_NAMES for name, _ in network.named_children())


def has_cifar_stem(alterations: Sequence[Alteration]) -> bool:
    return any(alteration.kind == "cifar stem" for alteration in alterations)


def describe_assumptions(alterations: Sequence[Alteration]) -> Iterator[str]:
    """Yields what `alterations` assume about layers without weights, which no checkpoint records."""
    hint = "If yours differs, name it as my_module:factory."
    if has_cifar_stem(alterations):
        yield f"The network was given the CIFAR stem: 3 × 3, with stride 1 and no pooling. {hint}"
    for alteration in alterations:
        if alteration.kind == "Sequential":
            yield f"In {alteration.layer}, all before the linear layer was taken to be dropout. {hint}"


def _is_resnet(network: nn.Module) -> bool:
    return dict(network.named_children()).keys() >= _RESNET_LAYER_NAMES


def _find_stem_alterations(network: nn.Module, weights: Weights) -> Iterator[Alteration]:
    convolutions = ((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d))
    name, conv = next(convolutions, ("", None))
    checkpoint_weight = weights.get(f"{name}.weight")
    if conv is None or checkpoint_weight is None or checkpoint_weight.ndim != 4:
        return
    if _is_resnet(network) and conv.kernel_size == (7, 7) and checkpoint_weight.shape[2:] == (3, 3):
        yield Alteration(layer=name, kind="cifar stem", arguments=(conv.out_channels,))
    if conv.in_channels == 3 and checkpoint_weight.shape[1] == 1:
        yield Alteration(layer=name, kind="one channel")


def _find_auxiliary_alterations(network: nn.Module, weights: Weights) -> Iterator[Alteration]:
    for name, branch in network.named_children():
        if name not in _AUXILIARY_LAYER_NAMES:
            continue
        *_, (last_layer_name, linear) = (
            child for child in branch.named_children() if isinstance(child[1], nn.Linear)
        )
        checkpoint_weight = weights.get(f"{name}.{last_layer_name}.weight")
        if not any(key.startswith(f"{name}.") for key in weights):
            yield Alteration(layer=name, kind="Identity")
        elif (
            isinstance(linear, nn.Linear)
            and checkpoint_weight is not None
            and len(checkpoint_weight) != linear.out_features
        ):
            yield Alteration(
                layer=f"{name}.{last_layer_name}",
                kind="Linear",
                arguments=(linear.in_features, len(checkpoint_weight)),
            )


def _find_output_alterations(network: nn.Module, weights: Weights) -> Iterator[Alteration]:
    """Finds the layers of which `weights` have another number of outputs, and otherwise the same shape."""
    for name, layer in network.named_modules():
        checkpoint_weight = weights.get(f"{name}.weight")
        if (
            isinstance(layer, nn.Linear | nn.Conv2d)
            and checkpoint_weight is not None
            and checkpoint_weight.shape[1:] == layer.weight.shape[1:]
            and len(checkpoint_weight) != len(layer.weight)
        ):
            yield Alteration(layer=name, kind="outputs", arguments=(len(checkpoint_weight),))


def _find_head_alterations(
    network: nn.Module, last_layer_name: str, weights: Weights
) -> tuple[list[Alteration], str]:
    """Finds a last layer that was put into a `Sequential`, taken out of one, or moved within one."""
    linear, parent = network.get_submodule(last_layer_name), last_layer_name.rpartition(".")[0]
    if f"{last_layer_name}.weight" in weights or not isinstance(linear, nn.Linear):
        return [], last_layer_name
    parent_module = network.get_submodule(parent)
    is_whole_head = isinstance(parent_module, nn.Sequential) and all(
        layer is linear or isinstance(layer, nn.Dropout) for layer in parent_module
    )
    for layer_path in (last_layer_name, parent) if is_whole_head else (last_layer_name,):
        weight_keys = [
            key for key in weights if key.startswith(f"{layer_path}.") and not key.endswith(".bias")
        ]
        # Between two layers lies an activation, which no checkpoint records.
        match = (
            re.fullmatch(rf"{re.escape(layer_path)}(?:\.(\d))?\.weight", weight_keys[0])
            if len(weight_keys) == 1
            else None
        )
        if not match:
            continue
        name, alterations = match[0].removesuffix(".weight"), []
        if match[1]:
            alterations.append(Alteration(layer=layer_path, kind="Sequential"))
            alterations += [
                Alteration(layer=f"{layer_path}.{index}", kind="Identity") for index in range(int(match[1]))
            ]
        shape = linear.in_features, linear.out_features, int(f"{name}.bias" in weights)
        return [*alterations, Alteration(layer=name, kind="Linear", arguments=shape)], name
    return [], last_layer_name
