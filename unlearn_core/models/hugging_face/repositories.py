"""Finds the files of a Hugging Face model, in a folder or on the hub."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from unlearn_core.checksums import compute_file_digest
from unlearn_core.errors import InputError
from unlearn_core.models.checkpoints.safe_reader import CHECKPOINT_SUFFIXES
from unlearn_core.models.sources.transformers_models import HF_PREFIX, require_transformers

CONFIG_FILE, PROCESSOR_FILE = "config.json", "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_FILE, "processor_config.json")
_ADAPTER_FILE = "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(@[\w./-]+)?")
_PUBLISHERS = {"apple", "facebook", "google", "laion", "microsoft", "nvidia", "openai", "timm"}
"""Owners on the hub whose models count as public. Anyone else's may have been tuned on the user's data."""


@dataclass(frozen=True)
class ModelRepository:
    directory: Path
    pinned: str | None = None
    """For a model of the hub, its id and commit, as `OWNER/NAME@COMMIT`."""

    @property
    def display_name(self) -> str:
        return self.pinned or str(self.directory.resolve())

    @property
    def weight_files(self) -> list[Path]:
        return next(filter(None, (sorted(self.directory.glob(pattern)) for pattern in _WEIGHT_FILES)), [])

    def compute_digest(self) -> str:
        """Returns the SHA-256 of its weights' file, or that of the hashes of several."""
        digests = [compute_file_digest(path) for path in self.weight_files]
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def is_published(name: str) -> bool:
    """Whether the full `name` of a network is that of a known publisher's model on the hub."""
    match = _HUB_ID.fullmatch(name.removeprefix(HF_PREFIX))
    return bool(name.startswith(HF_PREFIX) and match and match["owner"] in _PUBLISHERS)


def is_possible_hub_id(text: str, base_directory: Path) -> bool:
    """Whether `text` is not a mistyped path under `base_directory`, and so may be sent to the hub."""
    match = _HUB_ID.fullmatch(text)
    return bool(
        match and not text.endswith(CHECKPOINT_SUFFIXES) and not (base_directory / match["owner"]).exists()
    )


def find_repository(name: str, base_directory: Path, with_weights: bool = True) -> ModelRepository:
    """Returns the local directory `name` if it exists, and otherwise downloads the hub's model.

    Args:
        name: A directory, or `OWNER/NAME` with an optional `@REVISION`, after an optional `hf:`.
        base_directory: The directory from which a relative path starts.
        with_weights: Whether the weights are needed too.
    """
    require_transformers()
    name = name.removeprefix(HF_PREFIX)
    if (directory := base_directory / Path(name).expanduser()).is_dir():
        repository = ModelRepository(directory)
    elif is_possible_hub_id(name, base_directory):
        repository = _download_repository(name, with_weights)
    else:
        raise InputError(
            f"there is no folder {directory}, and {name!r} is not taken for a hub id, OWNER/NAME",
            code="missing_path",
        )
    if with_weights and (repository.directory / _ADAPTER_FILE).exists():
        raise InputError(
            f"{repository.display_name} has an adapter ({_ADAPTER_FILE}), which is not read. Merge it into "
            "the weights, as PEFT's merge_and_unload() does, and save the result in a new folder",
            code="unmerged_adapter",
        )
    if not (repository.directory / CONFIG_FILE).is_file():
        raise InputError(
            f"{repository.display_name} is not a Hugging Face model: it has no {CONFIG_FILE}",
            code="missing_config",
        )
    if with_weights and not repository.weight_files:
        raise InputError(
            f"{repository.display_name} has no model.safetensors or pytorch_model.bin", code="missing_weights"
        )
    return repository


def _download_repository(name: str, with_weights: bool) -> ModelRepository:
    from huggingface_hub import snapshot_download

    model_id, _, revision = name.partition("@")
    try:
        for weight_pattern in _WEIGHT_FILES:
            files = [CONFIG_FILE, *PROCESSOR_FILES]
            files += [weight_pattern, f"{weight_pattern}.index.json", _ADAPTER_FILE] if with_weights else []
            directory = Path(snapshot_download(model_id, revision=revision or None, allow_patterns=files))
            revision = directory.name  # the cache names each snapshot for its commit
            if not with_weights or any(directory.glob(weight_pattern)):
                break
    except Exception as error:  # the hub's client has errors of its own, and of its HTTP library
        reason = " ".join(str(error).split())
        raise InputError(
            f"{name} is no folder, and cannot be had from the hub: {reason:.300}", code="download_failed"
        ) from error
    return ModelRepository(directory, f"{model_id}@{revision}")
