"""Reads and writes model directories. A directory is written atomically, and is immutable afterwards."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.errors import InputError
from unlearn_core.model_directory import layout, passthrough
from unlearn_core.model_directory.content_ledger import DIGESTS_FILE, ContentLedger
from unlearn_core.model_directory.metadata import (
    DELETED_FILE,
    EARLIER_RECEIPTS_DIRECTORY,
    FEATURES_DIRECTORY,
    LEDGER_FILE,
    LOADER_FILE,
    METADATA_FILE,
    RECEIPT_FILE,
    RECEIPT_TEXT_FILE,
    RIDGE_SUMS_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    list_files,
    read_metadata,
)
from unlearn_core.model_directory.quality import VersionQuality
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.model_directory.ridge_ledger import RidgeLedger
from unlearn_core.model_directory.stored_features import StoredFeatures
from unlearn_core.model_directory.verifier import DirectoryVerifier, compute_metadata_digest
from unlearn_core.model_directory.weight_files import drop_unread_config_fields, read_weights, write_weights
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.comparison import are_weights_equal, get_backbone_weights
from unlearn_core.models.heads import RidgeHead
from unlearn_core.models.outputs import is_softmax_trained
from unlearn_core.temporary_directories import check_guards, create_temporary_directory, delete_directory


def validate_output_directory(output_directory: Path, source: Path | None = None) -> None:
    """Raises `InputError` unless `output_directory` can be written without changing any existing file.

    It must also lie outside `source`, the input model directory, if there is one.
    """
    if source and output_directory.resolve().is_relative_to(source.resolve()):
        raise InputError(
            f"--out must lie outside {source}, which is never changed", code="output_inside_input"
        )
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(
            f"{output_directory} already exists, and nothing is ever overwritten; name a new folder",
            code="output_exists",
        )
    if not (
        parent := next(ancestor for ancestor in output_directory.resolve().parents if ancestor.exists())
    ).is_dir():
        raise InputError(f"cannot make {output_directory}: {parent} is not a folder", code="not_a_directory")


@dataclass(frozen=True)
class ModelDirectory:
    """The content of a model directory, in memory."""

    metadata: ModelMetadata
    model: Classifier
    ledger: RidgeLedger | None = None
    """Set only for a ridge head from which rows can still be removed exactly."""
    source: Path | None = None
    """The path that it was loaded from."""
    imported: bool = False
    """Whether its chain of receipts begins with `import`, so that no sweep has seen its data."""
    kept: StoredFeatures | None = None
    """The features of the ledger's entries. A directory of the first release has none."""
    content_ledger: ContentLedger | None = None
    """None if nothing is recorded: for an imported model, or one that an earlier release wrote."""
    earlier_qualities: Sequence[VersionQuality] = ()
    """The quality of each earlier version that one of its receipts has measured, oldest first."""

    @classmethod
    def from_path(cls, path: Path) -> "ModelDirectory":
        """Loads the model directory at `path`. Raises `InputError` if any file has changed."""
        metadata = read_metadata(path)
        verifier = DirectoryVerifier(path, metadata)
        # The ledger and the features are large, so they are verified lazily, as they are read.
        large_files = {
            LEDGER_FILE,
            *(name for name in metadata.sha256 if name.startswith(f"{FEATURES_DIRECTORY}/")),
        }
        if problems := verifier.check_file_hashes(skip=large_files):
            raise InputError(problems[0], code="damaged_model")
        try:
            model, ledger = layout.restore_model(metadata, read_weights(path, metadata)), None
            if isinstance(model.head, RidgeHead):
                state = load_file(path / RIDGE_SUMS_FILE)
                for name, total in model.head.sums.items():
                    total.copy_(state[name])
                model.head.peak.copy_(state.get("peak", model.head.peak))
                ledger = RidgeLedger.from_state_dict(
                    np.load(path / LEDGER_FILE, mmap_mode="r", allow_pickle=False), state
                )
        except InputError:
            raise
        except (OSError, ValueError, EOFError, RuntimeError, AttributeError, SafetensorError) as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"cannot open the model in {path}: {reason:.300}", code="unloadable_model"
            ) from error
        if (path / RECEIPT_FILE).exists() and (chain_problems := verifier.check_receipt_chain()):
            raise InputError(chain_problems[0], code="broken_chain")
        metadata = metadata.model_copy(update={"source_sha256": verifier.source_sha256})
        is_imported = verifier.first_receipt.get("command") == "import"
        stored_features, content_ledger = (
            StoredFeatures.from_directory(path, metadata.sha256),
            ContentLedger.from_directory(path),
        )
        return cls(
            metadata,
            model,
            ledger,
            path,
            is_imported,
            stored_features,
            content_ledger if DIGESTS_FILE in metadata.sha256 else None,
            [
                VersionQuality(**quality["previous"])
                for receipt in verifier.receipts
                if (quality := receipt.content.get("quality"))
            ],
        )

    @property
    def is_single_label(self) -> bool:
        """Whether there is evidence that its scores enter one softmax, which a common shift preserves."""
        metadata = self.metadata
        if metadata.task:
            return metadata.task == "single-label"
        is_user_model = self.imported or metadata.form is not None or metadata.prefix is not None
        return metadata.one_logit or not is_user_model or is_softmax_trained(self.model)

    def replace_model(self, model: Classifier, ledger: RidgeLedger | None) -> "ModelDirectory":
        """Returns a copy with the unlearned `model`, in the form in which it will be written.

        `ledger` is None if rows can no longer be removed from `model` exactly.
        """
        stored_features = None
        if self.kept and self.ledger and ledger:
            stored_features = self.kept.mark_erased(ledger.removed - self.ledger.removed)
        metadata, network = self.metadata, self.metadata.network
        if (
            network
            and network.frozen
            and not are_weights_equal(get_backbone_weights(model), get_backbone_weights(self.model))
        ):
            metadata = metadata.model_copy(update={"network": network.model_copy(update={"frozen": False})})
        return replace(
            self, metadata=metadata, model=model, ledger=ledger, kept=stored_features
        ).to_stored_form(is_after_deletion=True)

    def to_stored_form(self, is_after_deletion: bool = False) -> "ModelDirectory":
        """Returns the directory as it will be read back, so that measurements apply to the written model."""
        metadata = self.metadata
        if self.ledger:
            return self
        if metadata.head == "ridge":  # its sums include the deleted rows, so they are dropped
            metadata = metadata.model_copy(update={"head": "msl-mse", "ridge": None})
        unused_tensors = (
            passthrough.find_unused_weights(metadata, self.model)
            if is_after_deletion or metadata.deletions
            else None
        )
        metadata, weights = layout.flatten_model(metadata, self.model, unused_tensors)
        return replace(self, metadata=metadata, model=layout.restore_model(metadata, weights))

    def to_training_features(self, rows: DatasetView) -> DatasetView:
        """Returns image `rows` as the features that the sweep cached, and vector `rows` unchanged."""
        model, network = self.model, self.metadata.network
        if not (rows.pixels and network):
            return rows
        model = model.with_backbone(model.backbone, network.precision == "bfloat16")
        return DatasetView.from_array(model.over(rows, model.embed).half(), rows.y)

    def write(
        self,
        output_directory: Path,
        receipt: Receipt,
        add_files: Callable[[Path, ModelMetadata], None] | None = None,
    ) -> None:
        """Writes a new model directory.

        Args:
            output_directory: A path that `validate_output_directory` has accepted.
            receipt: Is completed with the model's hashes and path, and written into the directory.
            add_files: Writes further files into the directory, which its hashes then cover.
        """
        unused_tensors = passthrough.find_unused_weights(self.metadata, self.model)
        metadata, weights = layout.flatten_model(
            self.metadata, self.model, unused_tensors if self.metadata.deletions else None
        )
        metadata = drop_unread_config_fields(metadata)
        passthrough.record_in_receipt(receipt, metadata, unused_tensors)
        receipt.preprocessing = metadata.pixels.describe() if metadata.pixels else None
        with _write_directory_atomically(output_directory) as temporary_path:
            self._write_model(temporary_path, metadata, weights)
            if add_files:
                add_files(temporary_path, metadata)
            unchanged_files = self.kept.write(temporary_path) if self.kept else {}
            if self.source and self.ledger:
                unchanged_files[LEDGER_FILE] = self.source / LEDGER_FILE
            for name, path in unchanged_files.items():
                _link_or_copy_file(path, temporary_path / name)
            known_hashes = {
                name: metadata.sha256.get(name) for name in unchanged_files
            }  # too large to rehash
            hashes = {
                name: known_hashes.get(name) or compute_file_digest(temporary_path / name)
                for name in list_files(temporary_path)
            }
            receipt.model_after, receipt.out = hashes[WEIGHTS_FILE], str(output_directory.resolve())
            receipt.source_sha256 = metadata.source_sha256
            receipt.files = {
                **hashes,
                METADATA_FILE: compute_metadata_digest(metadata.model_dump(mode="json")),
            }
            if self.source:
                _copy_receipts(self.source, temporary_path / EARLIER_RECEIPTS_DIRECTORY)
            if self.source and (self.source / RECEIPT_FILE).exists():
                receipt.previous_receipt_sha256 = compute_file_digest(self.source / RECEIPT_FILE)
            _write_text(
                temporary_path / RECEIPT_FILE,
                json.dumps(receipt.to_dict(), indent=1, ensure_ascii=False) + "\n",
            )
            _write_text(temporary_path / RECEIPT_TEXT_FILE, receipt.to_text() + "\n")
            hashes = {
                name: hashes.get(name) or compute_file_digest(temporary_path / name)
                for name in list_files(temporary_path)
            }
            _write_text(
                temporary_path / METADATA_FILE,
                metadata.model_copy(update={"sha256": hashes}).model_dump_json(indent=1) + "\n",
            )

    def _write_model(self, temporary_path: Path, metadata: ModelMetadata, weights: Weights) -> None:
        write_weights(temporary_path, metadata, weights)
        if self.ledger:
            head = self.model.head
            assert isinstance(head, RidgeHead)
            (temporary_path / RIDGE_SUMS_FILE).write_bytes(
                save({**head.sums, "peak": head.peak, **self.ledger.to_state_dict()})
            )
            if not self.source:
                np.save(temporary_path / LEDGER_FILE, self.ledger.table)
        if self.content_ledger:
            (temporary_path / DIGESTS_FILE).write_bytes(self.content_ledger.to_bytes())
        _write_text(temporary_path / LOADER_FILE, layout.build_loader_source(metadata))
        _write_text(temporary_path / DELETED_FILE, metadata.deleted.to_csv())


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _link_or_copy_file(source: Path, destination: Path) -> None:
    """Hard-links the immutable file `source` to `destination`, or copies it if linking fails."""
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)


def _copy_receipts(source: Path, destination: Path) -> None:
    """Copies all receipts of `source` to `destination`, so that they survive the deletion of `source`."""
    destination.mkdir()
    earlier_receipts = list((source / EARLIER_RECEIPTS_DIRECTORY).glob("[0-9]*.*"))
    for file in earlier_receipts:
        _link_or_copy_file(file, destination / file.name)
    sequence_number = 1 + max(
        (int(file.stem) for file in earlier_receipts if file.stem.isdecimal()), default=0
    )
    for file in (source / RECEIPT_FILE, source / RECEIPT_TEXT_FILE):
        if file.exists():
            shutil.copyfile(file, destination / f"{sequence_number:04}{file.suffix}")


@contextmanager
def _write_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yields a hidden temporary directory, and renames it to `output_directory` unless the block raises."""
    output_directory = output_directory.resolve()
    prefix = f".{output_directory.name[:100]}.partial-"
    for stale_directory in output_directory.parent.glob(
        f"{glob.escape(prefix)}*"
    ):  # the registry is per node
        with suppress(OSError):
            delete_directory(stale_directory)
    with create_temporary_directory(output_directory.parent, prefix) as temporary_path:
        try:
            yield temporary_path
            for path in (*temporary_path.rglob("*"), temporary_path):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        finally:
            check_guards()  # an erasure deletes `temporary_path`, so it also explains an error above
        temporary_path.rename(output_directory)  # fails if the destination is no longer empty
