"""The references by which a stage identifies its data, model, method and audit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from orchestration.stages.keys import StoredName, exclude_from_key, include_in_key_if_set
from orchestration.stages.user_code import UserCode
from orchestration.store.records import RecordKey
from unlearn_core.audits import Audit
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.errors import InputError
from unlearn_core.methods import METHODS, Method
from unlearn_core.models.architecture import Architecture


@dataclass(frozen=True)
class AuditRef[AuditKind: Audit]:
    """Identifies an audit and its options in a stage's key."""

    name: Annotated[str, StoredName("name")]
    version: Annotated[int, StoredName("version")]
    options: Annotated[AuditKind, StoredName("options")]
    """The audit itself, whose fields are its options."""


@dataclass(frozen=True)
class MethodCode:
    """Identifies the code of a method, so that a change to it changes the keys of its results."""

    use: Annotated[str, StoredName("use")]
    """A registered name, or `my_module:MyMethod`."""
    version: Annotated[int, StoredName("version")]
    source_digest: Annotated[str | None, StoredName("source_digest")]
    """The hash of `user_code`, or None for a registered method."""
    user_code: UserCode | None = exclude_from_key()

    @contextmanager
    def load_class(self) -> Iterator[type[Method]]:
        """Yields the method's class, and keeps the user's modules importable inside the block."""
        if self.user_code is None:
            yield METHODS[self.use]
        else:
            with self.user_code.install_import_hook():
                yield self.user_code.resolve_reference(self.use)


@dataclass(frozen=True)
class MethodSetting:
    """A method with a value for each of its options."""

    code: Annotated[MethodCode, StoredName("code")]
    options: Annotated[dict[str, Any], StoredName("options")]
    public_weights_key: Annotated[RecordKey | None, StoredName("public")] = include_in_key_if_set()
    """For a method with `starts_clean`, the key of the original's public initial weights."""

    @contextmanager
    def load_method(self) -> Iterator[Method]:
        """Yields the method, ready to run. An `InputError` inside the block fails only this job."""
        with self.code.load_class() as method_class:
            try:
                yield method_class(**self.options)
            except InputError as error:  # it would abort the sweep, but concerns only one method
                raise RuntimeError(str(error)) from error


@dataclass(frozen=True)
class TrainingData:
    """Training and validation rows. The test split is omitted, so it cannot influence a selection."""

    train: Annotated[RecordKey, StoredName("train")]
    validation_from: Annotated[RecordKey | None, StoredName("validation_from")]
    """The split that holds the validation rows, if the model was already trained on all of `train`."""
    preprocessing: Annotated[ImagePreprocessing | None, StoredName("pixels")]
    """The preprocessing of the images, or None if the rows are features."""


@dataclass(frozen=True)
class ModelRef:
    """A trained model with its data: the full network on images, or its neck and head on features."""

    architecture: Annotated[Architecture, StoredName("architecture")]
    weights: Annotated[RecordKey, StoredName("weights")]
    data: Annotated[TrainingData, StoredName("data")]
