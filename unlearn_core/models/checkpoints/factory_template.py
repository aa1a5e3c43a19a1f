"""Writes the factory that a user needs for a library's network whose last layer they replaced by several."""

import re

from unlearn_core.models.checkpoints.checkpoint_format import Weights


def build_factory_template(network_name: str, last_layer_name: str, weights: Weights) -> str | None:
    """Returns advice with a factory's source, or None unless `weights` have a `Sequential` as the head.

    Args:
        network_name: The library's network, as `resolve_network_name` gives it.
        last_layer_name: The name of the last linear layer that the library builds.
        weights: The checkpoint's, under the network's keys where it has them.
    """
    for head_name in (last_layer_name, last_layer_name.rpartition(".")[0]):
        pattern = re.compile(rf"{re.escape(head_name)}\.(\d\d?)\.weight")
        shapes = {int(match[1]): weights[key].shape for key in weights if (match := pattern.fullmatch(key))}
        if len(shapes) > 1 and all(len(shape) in (1, 2) for shape in shapes.values()):
            break
    else:
        return None
    layers = []
    for index in range(max(shapes) + 1):
        if index not in shapes:
            layers.append("nn.ReLU()" if index - 1 in shapes else "nn.Dropout()")
        elif len(shapes[index]) == 1:
            layers.append(f"nn.BatchNorm1d({shapes[index][0]})")
        else:
            bias = "" if f"{head_name}.{index}.bias" in weights else ", bias=False"
            layers.append(f"nn.Linear({shapes[index][1]}, {shapes[index][0]}{bias})")
    library, _, model_name = network_name.rpartition(":")
    constructor = "torchvision.models.get_model" if library else "timm.create_model"
    return "\n".join(
        [
            f"Its {head_name} has several layers, and a checkpoint records no activation. Save this as "
            "my_network.py, correct the guessed ReLU and Dropout, and name my_network:build as the backbone:",
            f"  import {library or 'timm'}",
            "  from torch import nn",
            "  def build():",
            f"      network = {constructor}({model_name!r})",
            f"      network.set_submodule({head_name!r}, nn.Sequential({', '.join(layers)}))",
            "      return network",
        ]
    )
