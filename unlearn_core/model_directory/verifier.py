"""`unlearn verify`: checks that a model directory is unchanged, and that its receipts form one chain.

The hashes detect corruption or a swapped file. They are not signatures, so someone who rewrites the whole
directory can make them agree; to rule that out, store the hash of the latest receipt elsewhere.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from unlearn_core.checksums import compute_file_digest
from unlearn_core.errors import InputError
from unlearn_core.model_directory.metadata import (
    CHECKPOINT_FILE,
    DELETED_FILE,
    EARLIER_RECEIPTS_DIRECTORY,
    METADATA_FILE,
    RECEIPT_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    list_files,
    read_metadata,
)
from unlearn_core.model_directory.receipt import escape_control_characters
from unlearn_core.models.checkpoints.safe_reader import read_checkpoint_file
from unlearn_core.models.hugging_face.repositories import ModelRepository


def compute_metadata_digest(metadata: dict[str, Any]) -> str:
    """Returns the SHA-256 of `metadata`, the content of `model.json`, without its `sha256` field."""
    fields = {name: value for name, value in metadata.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class _StoredReceipt:
    name: str
    sha256: str
    content: dict[str, Any]


class DirectoryVerifier:
    """The checks on the model directory at `path`. Each returns a message for each problem."""

    def __init__(self, path: Path, metadata: ModelMetadata) -> None:
        self._path, self._metadata = path, metadata

    @property
    def has_all_hashes(self) -> bool:
        """Whether each file has a hash. The first release hashed only weights and sums."""
        return RECEIPT_FILE in self._metadata.sha256

    @property
    def source_sha256(self) -> str | None:
        """The hash of the file from which the model descends, which is where its first receipt starts."""
        receipt = self.first_receipt
        imported_sha256 = receipt.get("model_before") if receipt.get("command") == "import" else None
        return self._metadata.source_sha256 or imported_sha256

    @property
    def first_receipt(self) -> dict[str, Any]:
        return self.receipts[0].content if self.receipts else {}

    @cached_property
    def receipts(self) -> list[_StoredReceipt]:
        """All receipts, oldest first. One that cannot be read has no content."""
        earlier_paths = sorted(
            (self._path / EARLIER_RECEIPTS_DIRECTORY).glob("[0-9]*.json"),
            key=lambda path: (len(path.name), path),
        )
        stored_receipts = []
        for path in filter(Path.is_file, (*earlier_paths, self._path / RECEIPT_FILE)):
            try:
                content = dict(json.loads(path.read_bytes()))
            except (ValueError, TypeError):
                content = {}
            stored_receipts.append(
                _StoredReceipt(path.relative_to(self._path).as_posix(), compute_file_digest(path), content)
            )
        return stored_receipts

    def check_file_hashes(self, skip: Collection[str] = ()) -> list[str]:
        """Checks the existing files but `skip`. One without a hash is compared with its expected content."""
        hashes, problems = self._metadata.sha256, []
        for name in list_files(self._path):
            if name in hashes or name == WEIGHTS_FILE:
                is_intact = name in skip or compute_file_digest(self._path / name) == hashes.get(name)
            elif name == CHECKPOINT_FILE:
                is_intact = self._is_checkpoint_consistent()
            elif name == DELETED_FILE:
                is_intact = (self._path / name).read_bytes() == self._metadata.deleted.to_csv().encode()
            else:
                is_intact = True
            if not is_intact:
                problems.append(f"{self._path / name} has changed since it was written")
        return problems

    def check_file_list(self) -> list[str]:
        """Checks that the directory has the files that it was written with, and no others."""
        present = set(list_files(self._path))
        expected = {*self._metadata.sha256, METADATA_FILE, WEIGHTS_FILE, RECEIPT_FILE}
        if self._metadata.prefix is not None:
            expected.add(CHECKPOINT_FILE)
        added = present - expected if self.has_all_hashes else set()
        return [
            *(f"{self._path / name} is missing" for name in sorted(expected - present)),
            *(f"{self._path / name} was added after the folder was written" for name in sorted(added)),
        ]

    def check_receipt_chain(self) -> list[str]:
        """Checks that each receipt starts where the one before it ends, and that the last is this model's."""
        problems = [
            f"{self._path / receipt.name} is damaged" for receipt in self.receipts if not receipt.content
        ]
        if problems or not self.receipts:
            return problems
        for previous, current in pairwise(self.receipts):
            is_linked = current.content.get("model_before") == previous.content.get("model_after")
            if not is_linked or current.content.get("previous_receipt_sha256") not in (None, previous.sha256):
                problems.append(f"{self._path / current.name} does not follow from {previous.name}")
        for receipt in self.receipts:
            if receipt.content.get("source_sha256") not in (None, self.source_sha256):
                problems.append(f"{self._path / receipt.name} names another source than {METADATA_FILE} does")
        latest = self.receipts[-1].content
        metadata_hashes = {
            **self._metadata.sha256,
            METADATA_FILE: compute_metadata_digest(json.loads((self._path / METADATA_FILE).read_bytes())),
        }
        receipt_hashes = {**latest.get("files", {}), WEIGHTS_FILE: latest.get("model_after")}
        problems += [
            f"{self._path / name} is not the one that {RECEIPT_FILE} was written for"
            for name, digest in receipt_hashes.items()
            if metadata_hashes.get(name) != digest
        ]
        return problems

    def check_first_receipt(self) -> list[str]:
        """Checks that the chain of receipts does not begin with a `forget`, which must have a predecessor."""
        if self.first_receipt.get("command") == "forget":
            return [f"the receipts before {self._path / self.receipts[0].name} are missing"]
        return []

    def _is_checkpoint_consistent(self) -> bool:
        if self._metadata.prefix is None or not (self._path / WEIGHTS_FILE).exists():
            return self._metadata.prefix is not None
        if compute_file_digest(self._path / WEIGHTS_FILE) != self._metadata.sha256.get(WEIGHTS_FILE):
            return True  # the weights are reported, and are no valid reference
        try:
            checkpoint = read_checkpoint_file(self._path / CHECKPOINT_FILE)
        except InputError:
            return False
        weights = {
            self._metadata.prefix + name: value
            for name, value in load_file(self._path / WEIGHTS_FILE).items()
        }
        if not isinstance(checkpoint, dict) or checkpoint.keys() != weights.keys():
            return False
        return all(
            isinstance(tensor, Tensor) and tensor.equal(weights[name]) for name, tensor in checkpoint.items()
        )


@dataclass(frozen=True)
class VerificationResult:
    """The result of `unlearn verify`."""

    model: str
    problems: list[str]
    files: int
    unchecked: list[str]
    """The files for which `model.json` has no hash."""
    receipts: int
    receipt_sha256: str | None
    source_sha256: str | None

    def to_dict(self) -> dict[str, Any]:
        return {"ok": not self.problems, **asdict(self)}

    def to_text(self) -> str:
        if self.problems:
            return "\n".join(
                [
                    f"{escape_control_characters(self.model)} FAILED",
                    *(f"  {escape_control_characters(problem)}" for problem in self.problems),
                ]
            )
        lines = [
            f"{self.model} is as it was written: {self.files} files, and a chain of {self.receipts} receipts."
        ]
        lines.append(f"SHA-256 of its latest receipt: {self.receipt_sha256}")
        if self.source_sha256:
            lines.append(f"SHA-256 of the file that it descends from: {self.source_sha256}")
        if self.unchecked:
            lines.append(
                f"Not checked, because the folder holds no hash of them: {', '.join(self.unchecked)}"
            )
        return "\n".join(map(escape_control_characters, lines))


def _compute_source_digest(source: Path) -> str:
    if source.is_file():
        return compute_file_digest(source)
    if not (repository := ModelRepository(source)).weight_files:
        raise InputError(
            f"{source} is not a file, nor a Hugging Face folder with weights", code="missing_path"
        )
    return repository.compute_digest()


def verify_model_directory(path: Path, source: Path | None = None) -> VerificationResult:
    """Checks every file of the model directory at `path`, and the chain of its receipts.

    If `source` is given, the model must descend from that checkpoint or Hugging Face directory.
    """
    metadata = read_metadata(path)
    verifier = DirectoryVerifier(path, metadata)
    problems = [
        *verifier.check_file_hashes(),
        *verifier.check_file_list(),
        *verifier.check_receipt_chain(),
        *verifier.check_first_receipt(),
    ]
    if source:
        digest = _compute_source_digest(source)
        if verifier.source_sha256 is None:
            problems.append(f"the folder does not record its source, so it cannot be tied to {source}")
        elif digest != verifier.source_sha256:
            problems.append(f"the model does not descend from {source}")
    present = list_files(path)
    unchecked = [
        name
        for name in present
        if name not in (*metadata.sha256, METADATA_FILE, CHECKPOINT_FILE, DELETED_FILE)
    ]
    latest_sha256 = verifier.receipts[-1].sha256 if verifier.receipts else None
    return VerificationResult(
        str(path),
        problems,
        len(present) - len(unchecked),
        unchecked,
        len(verifier.receipts),
        latest_sha256,
        verifier.source_sha256,
    )
