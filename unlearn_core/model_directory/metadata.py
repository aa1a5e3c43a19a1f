"""The schema of `model.json`, and the names of a model directory's files.

This is a published format. A field may be added, with a default that gives the old meaning; any other
change needs a new `METADATA_FORMAT_VERSION`, and code that still reads the old one.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.errors import InputError, format_names
from unlearn_core.hardware import Precision
from unlearn_core.model_directory.receipt import EntryStatusCode
from unlearn_core.models.architecture import Architecture, Backbone, UserNetwork
from unlearn_core.models.checkpoints.alterations import Alterations
from unlearn_core.models.checkpoints.checkpoint_format import CheckpointFormat
from unlearn_core.models.heads import HeadName
from unlearn_core.models.outputs import TaskType
from unlearn_core.options import Options, StoredOptions, describe_first_error
from unlearn_core.pipeline.guarantee import WeightFacts

METADATA_FORMAT_VERSION = 1
EXCLUSION_METHOD = "data.exclude"
"""The `method` of a deletion that was made by excluding rows from training."""
_ARCHITECTURE_FIELDS = {"width", "neck", "head", "log_score", "bias", "ridge"}
_BACKBONE_FIELDS = {"name", "pixels", "inputs", "pretrained", "precision"}


class LastLayerMetadata(Options):
    """The last linear layer of a user's own network."""

    name: str | None
    """None if no single linear layer gives the network's scores."""
    outputs: int


class NetworkMetadata(StoredOptions):
    """The stored form of a `Backbone`."""

    dumped_if_set = ("alterations", "config")

    name: str
    """Its full name, which one of `unlearn_core.models.sources` builds."""
    pixels: ImagePreprocessing | None = None
    inputs: int | None = None
    """The length of a vector, for a network that takes no images."""
    last: LastLayerMetadata | None = None
    """Set if the network comes from a user's checkpoint."""
    pretrained: bool = True
    """Whether it began with trained weights. If not, a ResNet for small images has the 3 × 3 stem."""
    precision: Precision = "float32"
    """The precision in which a sweep took its features."""
    public: bool = False
    """For a user's own network: whether they stated that its checkpoint was never trained on the data."""
    frozen: bool = False
    """Whether a sweep kept it frozen, and no deletion has changed it since."""
    alterations: Alterations = ()
    """What the user changed in a library's network."""
    config: str | None = None
    """Describes the network, for a source that needs more than a name."""

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> "NetworkMetadata":
        common_fields = backbone.model_dump(include=_BACKBONE_FIELDS)
        if not (user_network := backbone.own):
            return cls(**common_fields)
        last_layer = LastLayerMetadata(name=user_network.head, outputs=user_network.outputs)
        return cls(
            last=last_layer, alterations=user_network.alterations, config=user_network.config, **common_fields
        )


class DuplicateRecord(Options):
    """A training row that is identical to a deleted one, and that was not deleted with it."""

    id: str | None = None
    entry: int | None = None
    """Its entry number in the ridge ledger."""


class DeletionRecord(Options):
    """One earlier request, as `model.json` records it."""

    method: str
    exact: bool
    deleted: DeletionList
    matched: bool = False
    """For `data.exclude`: whether these names are known to have matched rows, which were then left out."""
    copies: list[DuplicateRecord] = Field([])
    new_backbone: bool = False
    """Whether the whole network was trained anew, so that nothing of the user's checkpoint is left in it."""
    harmful: bool = False
    """Whether these rows were poisoned or mislabelled."""
    absent: DeletionList = Field(default_factory=DeletionList)
    """Those of `deleted` that had no rows in the data, so that they were matched by name only."""
    doubts: list[str] = Field([])
    """The codes of the facts that blocked a guarantee for a model that was trained without these rows."""

    @property
    def is_certified(self) -> bool:
        """Whether its names count as deleted. If not, they are only kept for later sweeps to exclude."""
        return self.method != EXCLUSION_METHOD or self.matched


class ModelMetadata(StoredOptions):
    """The stored form of a model's `Architecture`, with its class names, origin and past deletions."""

    dumped_if_set = ("form", "one_logit", "task", "trained_epochs")

    format: int = METADATA_FORMAT_VERSION
    classes: list[str] = Field(min_length=1)
    network: NetworkMetadata | None
    width: int = Field(ge=1)
    """The number of the network's features, or the length of the vectors that the model takes."""
    neck: int | None = Field(None, ge=1)
    head: HeadName = "sfx-ce"
    log_score: bool = False
    bias: bool = True
    ridge: float | None = None
    layout: Literal["whole", "parts"] = "whole"
    """`whole`: the weights have the keys of the user's network, or of one `nn.Linear`."""
    prefix: str | None = None
    """The key prefix of the user's checkpoint, if the model was imported from one."""
    form: CheckpointFormat | None = None
    """The format of the user's checkpoint, if the model was imported from one."""
    one_logit: bool = False
    """Whether the stored last layer has one output, the logit of the second of two classes."""
    task: TaskType | None = None
    """Whether the model is single-label or multi-label, if that is known."""
    trained_epochs: int | None = Field(None, ge=1)
    """The length of its training, if the user has stated it. It sizes an audit's controls."""
    columns: dict[str, str] = Field({})
    """The column name for each role in its training table."""
    own_ids: bool = False
    """Whether its training data is known to have had ids of its own."""
    row_numbers_of: str | None = None
    """If its training data is known to have had none, the fingerprint of that file."""
    source_sha256: str | None = None
    """The hash of the user's checkpoint, or else of the sweep's original weights, that it descends from."""
    deletions: list[DeletionRecord] = Field([])
    copies: list[str] = Field([])
    """The known locations of earlier versions of the model."""
    sha256: dict[str, str] = Field({})
    """The hash of each other file in the directory."""

    @classmethod
    def from_architecture(cls, architecture: Architecture, classes: list[str]) -> "ModelMetadata":
        """Returns the stored form of `architecture`. `classes` has a name for each of its outputs."""
        backbone = architecture.backbone
        user_network = backbone.own if backbone else None
        return cls(
            classes=classes,
            network=NetworkMetadata.from_backbone(backbone) if backbone else None,
            one_logit=bool(backbone and backbone.has_one_logit)
            and (len(classes), architecture.head) == (2, "sfx-ce"),
            prefix=user_network.prefix if user_network else None,
            source_sha256=user_network.checkpoint if user_network else None,
            **architecture.model_dump(include=_ARCHITECTURE_FIELDS),
        )

    def to_architecture(self) -> Architecture:
        """Returns the architecture to build. Only the weights show whether it has a projection."""
        return Architecture(
            backbone=self._build_backbone(self.network) if self.network else None,
            classes=len(self.classes),
            **self.model_dump(include=_ARCHITECTURE_FIELDS),
        )

    def _build_backbone(self, network: NetworkMetadata) -> Backbone:
        user_network = None
        if network.last:
            user_network = UserNetwork(
                head=network.last.name,
                outputs=network.last.outputs,
                width=self.width,
                bias=self.bias,
                flops=None,
                prefix=self.prefix if network.config else self.prefix or "",
                alterations=network.alterations,
                config=network.config,
                checkpoint=self.source_sha256,
                code=None,
            )
        return Backbone(own=user_network, **network.model_dump(include=_BACKBONE_FIELDS))

    @classmethod
    def from_json(cls, content: bytes, source: str) -> "ModelMetadata":
        """Parses the `content` of a `model.json`, or raises an `InputError` that names the path `source`."""
        try:
            format_version = json.loads(content)["format"]
            if format_version != METADATA_FORMAT_VERSION:
                raise InputError(
                    f"{source} has format {format_version}; this release reads format "
                    f"{METADATA_FORMAT_VERSION}",
                    code="unsupported_version",
                )
            return cls.model_validate(json.loads(content))
        except InputError:
            raise
        except ValidationError as error:
            location, problem = describe_first_error(error)
            raise InputError(
                f"{source}: {'.'.join(map(str, location))}: {problem}", code="invalid_metadata"
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{source} is damaged, or does not describe a model folder", code="damaged_model"
            ) from error

    @property
    def deleted(self) -> DeletionList:
        """The union of the names in `deletions`."""
        return DeletionList.union([deletion.deleted for deletion in self.deletions])

    @property
    def excluded_from_training(self) -> DeletionList:
        """The names that no later training may read: `deleted`, and the ids of known duplicates."""
        duplicate_ids = [
            duplicate.id
            for deletion in self.deletions
            for duplicate in deletion.copies
            if duplicate.id is not None
        ]
        return DeletionList.union(
            [self.deleted, DeletionList(ids=duplicate_ids).with_fingerprint(self.row_numbers_of)]
        )

    def get_previous_statuses(self, kind: str) -> dict[str, EntryStatusCode]:
        """Returns the status in a new request of each deleted name, where `kind` is `id` or `group`."""
        statuses: dict[str, EntryStatusCode] = {}
        for deletion in sorted(self.deletions, key=lambda deletion: (deletion.is_certified, deletion.exact)):
            status: EntryStatusCode = "already_removed" if deletion.exact else "already_suppressed"
            is_doubted = set(deletion.doubts) - {"content_unknown"}
            if deletion.exact and (is_doubted or (self.may_have_seen_data and not deletion.new_backbone)):
                status = "partly_removed"
            statuses.update(
                dict.fromkeys(
                    deletion.deleted.get_names(kind), status if deletion.is_certified else "not_found"
                )
            )
            statuses.update(dict.fromkeys(deletion.absent.get_names(kind), "absent"))
        return statuses

    @property
    def may_have_seen_data(self) -> bool:
        """Whether its backbone is the user's own, which may have been trained on the same data."""
        return bool(self.network and self.network.last and not self.network.public)

    def add_trusted_entries(self, facts: WeightFacts) -> WeightFacts:
        """Returns `facts` with a trusted clause for the checkpoint entries that the user asked to keep."""
        if not (self.form and self.form.keep_entries):
            return facts
        clause = (
            f"the entries {format_names(self.form.keep_entries, 100)} of --keep-entry hold none of the data"
        )
        return replace(facts, trusted=[*facts.trusted, clause])

    @property
    def output_count(self) -> int:
        """The number of scores that the stored model gives."""
        return 1 if self.one_logit else len(self.classes)

    @property
    def pixels(self) -> ImagePreprocessing | None:
        """The preprocessing of its images, or None if it takes vectors."""
        return self.network.pixels if self.network else None


METADATA_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.pt"
LOADER_FILE = "load.py"
RIDGE_SUMS_FILE = "exact.safetensors"
LEDGER_FILE = "ledger.npy"
DELETED_FILE = "deleted.csv"
SAFETENSORS_CHECKPOINT_FILE = "checkpoint.safetensors"
FEATURES_DIRECTORY = "rows"
RECEIPT_FILE = "receipt.json"
RECEIPT_TEXT_FILE = "receipt.txt"
EARLIER_RECEIPTS_DIRECTORY = "earlier-receipts"

_IGNORED_NAMES = ("__pycache__", ".DS_Store", "Thumbs.db")


def read_metadata(path: Path) -> ModelMetadata:
    """Reads the `model.json` of the model directory at `path`."""
    try:
        return ModelMetadata.from_json((path / METADATA_FILE).read_bytes(), str(path / METADATA_FILE))
    except OSError as error:
        raise InputError(
            f"{path} is not a model folder ({METADATA_FILE}: {error.strerror}); `unlearn import` and "
            "`export` make one",
            code="not_a_model_directory",
        ) from error


def list_files(directory: Path) -> list[str]:
    """Returns the relative paths of the files in `directory`, except those under `_IGNORED_NAMES`."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if not path.is_dir())
    return sorted(path.as_posix() for path in paths if not set(path.parts) & set(_IGNORED_NAMES))
