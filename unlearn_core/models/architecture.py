"""The one description from which a classifier is built.

A sweep file's `model` section is resolved to an `Architecture`, and a model folder's metadata is its stored
form. The dumps of these classes enter the keys of stored results, so their fields cannot be renamed, and a
new field must stay out of the dump while it has its default.
"""

import torch
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.data.images.preprocessing import ImagePreprocessing, ImageSize
from unlearn_core.hardware import Precision
from unlearn_core.models.backbones import (
    BackboneShape,
    build_backbone,
    build_network,
    count_flops,
    measure_backbone,
)
from unlearn_core.models.checkpoints.alterations import Alterations, apply_alterations
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import HeadName, IdentityHead, build_head
from unlearn_core.models.outputs import to_two_classes
from unlearn_core.models.sources import get_user_module
from unlearn_core.models.wrapping import FeatureExtractor, resize_last_layer, to_channels_last
from unlearn_core.options import StoredOptions


class UserNetwork(StoredOptions):
    """How a user's network divides into backbone and head, and the format of its checkpoint."""

    dumped_if_set = ("key", "alterations", "config")

    head: str | None
    """The name of its last linear layer. If there is none, its scores stand for its features."""
    outputs: int
    width: int
    bias: bool
    """With `outputs` and `width`, the shape of that layer."""
    flops: int | None
    """The operations of one input's forward pass. A model folder does not record them."""
    prefix: str | None
    """What the checkpoint had before each key, such as `module.`, or None if there was no such file."""
    checkpoint: str | None
    """The digest of the checkpoint's file."""
    code: str | None
    """The digest of a factory's source, which only a sweep records."""
    key: str | None = None
    """Which of the checkpoint's sets of weights it has, if several fit."""
    alterations: Alterations = ()
    """What the user changed in a library's network."""
    config: str | None = None
    """Describes the network, for a source that needs more than a name."""


class Backbone(StoredOptions):
    """The network that turns an input into features."""

    dumped_if_set = ("inputs",)

    name: str
    """Its full name, which one of `unlearn_core.models.sources` builds."""
    pretrained: bool
    """Whether it starts from published weights or a checkpoint, and not from random weights."""
    pixels: ImagePreprocessing | None
    """The preprocessing of its images, or None if it takes vectors."""
    precision: Precision
    own: UserNetwork | None = None
    """Set if it comes from a user's checkpoint."""
    inputs: int | None = None
    """The length of a vector, if it takes no images."""

    @property
    def image_size(self) -> ImageSize:
        """The size of its input images, or 0 if it takes vectors."""
        return self.pixels.size if self.pixels else 0

    @property
    def shape(self) -> BackboneShape:
        """Its width and cost, and the size of the last layer that it came with."""
        if not self.own:
            return measure_backbone(self.name, self.image_size, self.pretrained)
        flops = self.own.flops
        if flops is None:
            with torch.random.fork_rng(devices=[]):
                flops = count_flops(self.build(), self.create_example_batch())
        return BackboneShape(self.own.width, flops, self.own.outputs)

    @property
    def has_one_logit(self) -> bool:
        """Whether its own last layer chooses between two classes with one output."""
        return self.own is not None and self.own.outputs == 1

    @property
    def gives_scores(self) -> bool:
        """Whether it is a user's network with no single last linear layer for a head to replace."""
        return self.own is not None and self.own.head is None

    def create_example_batch(self) -> Tensor:
        """Returns two inputs of zeros."""
        return torch.zeros(2, *self.pixels.input_shape) if self.pixels else torch.zeros(2, self.inputs or 0)

    def to_published_architecture(self) -> "Architecture":
        """Returns the architecture of this backbone with only the last layer that it came with."""
        shape, bias = self.shape, self.own.bias if self.own else True
        class_count = 2 if self.has_one_logit else shape.outputs or 1
        return Architecture(backbone=self, width=shape.width, classes=class_count, bias=bias)

    def build(self) -> nn.Module:
        """Builds the backbone with random weights, which it draws from torch's global stream."""
        if not self.own:
            backbone, _ = build_backbone(self.name, self.image_size, self.pretrained)
            return to_channels_last(backbone)
        network = apply_alterations(
            build_network(self.name, self.image_size, self.own.config), self.own.alterations
        )
        # The last layer stays inside, so that the network's `forward` still runs, but is never trained.
        if self.own.head is not None:
            resize_last_layer(network, self.own.head, self.own.outputs).requires_grad_(False)
        # A third-party `forward` might call `view`, which channels-last breaks.
        if not (get_user_module(self.name) or self.own.config):
            to_channels_last(network)
        return FeatureExtractor(network, self.own.head)


class Architecture(StoredOptions):
    """Everything that decides a classifier's shape."""

    dumped_if_set = ("ridge",)

    backbone: Backbone | None
    """None for a model that starts from features."""
    width: int
    """The number of features that the backbone gives, or that the model starts from."""
    classes: int
    neck: int | None = None
    """The width of a hidden layer after the backbone, if there is one."""
    projection: bool = False
    """Whether a new model has a square matrix before its head. Loaded weights may bring one regardless."""
    head: HeadName = "sfx-ce"
    log_score: bool = False
    """For a cosine head, whether the loss is minus the log of the true class's score."""
    bias: bool = True
    ridge: float | None = None
    """The strength of a `ridge` head's penalty."""

    def without_backbone(self) -> "Architecture":
        """Returns the architecture of all that follows the backbone."""
        return self.model_copy(update={"backbone": None})

    def build(self, seed: int) -> Classifier:
        """Builds a model with random weights.

        Args:
            seed: Decides the weights. The neck and head get the same ones with and without the backbone.
        """
        with seeds.seed_global_rng(seed, "backbone"):
            backbone = self.backbone.build() if self.backbone else nn.Identity()
        with seeds.seed_global_rng(seed, "top"):
            neck = nn.Sequential(nn.Linear(self.width, self.neck), nn.ReLU()) if self.neck else nn.Identity()
            head = (
                IdentityHead(self.classes)
                if self.backbone and self.backbone.gives_scores
                else build_head(
                    self.head, self.neck or self.width, self.classes, self.log_score, self.bias, self.ridge
                )
            )
        neck.requires_grad_(self.head != "ridge")  # a ridge head's neck is a fixed random layer
        autocast = self.backbone is not None and self.backbone.precision == "bfloat16"
        model = Classifier(backbone, neck, head, autocast)
        if self.projection:
            model.attach_projection()
        return model

    def build_initial_model(self, checkpoint: Weights | None = None) -> Classifier:
        """Builds a model with the backbone's pretrained weights, if it has any.

        The head is the last layer of those weights, if that is a linear layer of the same shape.

        Args:
            checkpoint: The weights of a user's network. Without them, the published ones are downloaded.
        """
        model = self.build(seed=0)
        if not (self.backbone and self.backbone.pretrained):
            return model
        last_layer: nn.Module
        if checkpoint and isinstance(model.backbone, FeatureExtractor):
            model.backbone.module.load_state_dict(checkpoint)
            if self.backbone.gives_scores:
                return model
            last_layer = model.backbone.last_layer
        else:
            published_backbone, last_layer = build_backbone(
                self.backbone.name, self.backbone.image_size, pretrained=True, download=True
            )
            model.backbone.load_state_dict(published_backbone.state_dict())
        if isinstance(last_layer, nn.Linear):
            layer_state = last_layer.state_dict()
            layer_state = to_two_classes(layer_state) if self.backbone.has_one_logit else layer_state
            if layer_state["weight"].shape == model.head.weight.shape:
                model.head.load_state_dict(layer_state)
        return model

    def load(self, weights: Weights) -> Classifier:
        """Builds a model in evaluation mode with `weights`.

        Args:
            weights: A classifier's state dict. If `backbone` is None, its backbone entries are ignored.
        """
        model = self.build(seed=0)
        if "projection" in weights:
            model.attach_projection()
        if self.backbone is None:
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith("backbone.")}
        model.load_state_dict(weights)
        return model.eval()
