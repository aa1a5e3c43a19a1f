"""Trains a model with the user's own function, and checks that it used only what it was given."""

import copy
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from unlearn_core import seeds
from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.io.filesystem import ImageFiles
from unlearn_core.errors import InputError
from unlearn_core.hardware import is_out_of_memory
from unlearn_core.models.checkpoints.safe_reader import CHECKPOINT_SUFFIXES, read_checkpoint_file
from unlearn_core.models.checkpoints.weight_sets import find_weight_sets
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.outputs import to_two_classes
from unlearn_core.models.wrapping import FeatureExtractor, resize_last_layer
from unlearn_core.temporary_directories import create_request_directory

_MAX_WITHHELD_CLASS_ACCURACY, _MIN_CHECKED_ROWS, _MAX_CHECKED_ROWS = 0.2, 5, 1000


class ContradictionError(Exception):
    """A measurement shows that a training function did not use only its arguments."""

    def to_input_error(self, reference: str) -> InputError:
        """Returns the error for the function `reference`, where its model was to serve as a baseline."""
        return InputError(
            f"{reference} must use only its arguments, but {self}", code="function_contradicted"
        )


@dataclass(frozen=True)
class TrainingFunction:
    """A user's `function(model, dataset, seed)`, which trains `model` in place."""

    reference: str
    """Its name, as `MODULE:FUNCTION`."""
    source_digest: str
    """The SHA-256 of its module, and of the user's other modules that it imports."""
    function: Callable[[nn.Module, Dataset, int], object]


def describe_trusted_function(reference: str, source_digest: str) -> str:
    """Returns the clause by which a guarantee takes the training function `reference` on trust."""
    return (
        f"the training function {reference} (source SHA-256 {source_digest}) uses only the untrained model "
        "and the rows that it is handed"
    )


@dataclass(frozen=True, eq=False)
class RowNames:
    """The id of each row of a `DatasetView.source`, and its path if the rows are image files."""

    ids: np.ndarray
    paths: np.ndarray | None

    @classmethod
    def from_tables(cls, *tables: SampleTable) -> "RowNames":
        """Returns the names of the concatenation of `tables`. A row that is not a file has the path ""."""
        paths = [list_image_paths(table) or [""] * len(table) for table in tables]
        all_paths = np.array([path for table_paths in paths for path in table_paths], object)
        return cls(np.concatenate([table.ids for table in tables]), all_paths if all_paths.any() else None)

    def select(self, indices: np.ndarray) -> "RowNames":
        return RowNames(self.ids[indices], None if self.paths is None else self.paths[indices])


def list_image_paths(table: SampleTable) -> list[str]:
    """Returns the path of each row of `table`, or an empty list if its rows are not image files."""
    reader = table.reader
    if not isinstance(reader, ImageFiles):
        return []
    return [reader.describe_location(row) for row in table.rows.tolist()]


class PermittedDataset(Dataset):
    """Preprocessed `(input, label)` pairs on the CPU. It holds a copy of `rows`, and no other row.

    Args:
        rows: The rows that may be trained on.
        names: One entry for each of them.
        directory: Where to write the inputs, if they are not resident in memory.
    """

    def __init__(self, rows: DatasetView, names: RowNames, directory: Path | None) -> None:
        self._pixels, self._labels, self._names = rows.pixels, rows.y.cpu().clone(), names
        self.was_read = False
        index = rows.index.to(rows.source.device)
        self._inputs: Tensor | Path
        if directory is None:
            self._inputs = rows.source.index_select(0, index).cpu()
            return
        self._inputs, array = directory / "inputs.npy", None
        for start in range(0, len(index), rows.chunk_size):
            values = rows.source.index_select(0, index[start : start + rows.chunk_size]).cpu().numpy()
            if array is None:
                shape = (len(index), *values.shape[1:])
                array = np.lib.format.open_memmap(self._inputs, "w+", values.dtype, shape)
            array[start : start + len(values)] = values

    @property
    def ids(self) -> list[str]:
        """Each row's id, as a list of samples names it."""
        self.was_read = True
        return self._names.ids.tolist()

    @property
    def labels(self) -> Tensor:
        """[n] each row's class, as the index of the model's output."""
        return self._labels.clone()

    @property
    def paths(self) -> list[str] | None:
        """Each row's image file, or None if the rows are not files."""
        self.was_read = True
        paths = self._names.paths
        return paths.tolist() if paths is not None and paths.all() else None

    def __len__(self) -> int:
        self.was_read = True  # a DataLoader reads the items in other processes
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, int]]:
        """Returns the items at `indices`. A DataLoader calls this, to preprocess a batch at once."""
        self.was_read, index = True, torch.as_tensor(indices)
        labels = self._labels[index].tolist()
        if isinstance(self._inputs, Path):
            values = torch.from_numpy(np.load(self._inputs, mmap_mode="r")[index.numpy()])
        else:
            values = self._inputs[index]
        inputs = self._pixels.to_inputs(values).contiguous() if self._pixels else values.float()
        return list(zip(inputs.unbind(), labels, strict=True))


def train_with_function(
    function: TrainingFunction,
    model: Classifier,
    rows: DatasetView,
    names: RowNames,
    seed: int,
    withheld: Sequence[DatasetView] = (),
    withheld_files: Iterable[str | Path] = (),
) -> None:
    """Trains `model` in place. Raises `ContradictionError` if `function` is seen to use any other data.

    Args:
        function: Gets the user's own module if `model` wraps one, and otherwise `model`.
        model: Has weights that never saw the data, on the device to train on.
        rows: The rows that may be trained on.
        names: One entry for each row of `rows.source`. The files of the other rows must not be opened.
        seed: Is passed to `function`, and seeds torch's global generators.
        withheld: Other labelled rows. Those of a class that `rows` lacks must not be recognised.
        withheld_files: Further files that must not be opened.
    """
    module, permitted = _extract_module(model, seed), names.select(rows.index.cpu().numpy())
    initial_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    all_paths, permitted_paths = (
        set(() if item.paths is None else item.paths) for item in (names, permitted)
    )
    with ExitStack() as stack:
        directory = (
            None if isinstance(rows.source, Tensor) else stack.enter_context(create_request_directory())
        )
        dataset = PermittedDataset(rows, permitted, directory)
        stack.enter_context(seeds.seed_global_rng(seed, "training function"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_forbid_reads({*all_paths, *map(str, withheld_files)}, permitted_paths))
        read_checkpoints = stack.enter_context(_record_checkpoint_reads())
        returned = _call_function(function, module.train(), dataset, seed)
    for path in read_checkpoints:
        _check_checkpoint(path, initial_state)
    _validate_trained_in_place(function.reference, module, initial_state, returned)
    if not dataset.was_read:
        raise ContradictionError("it never read its `dataset` argument, so it trained on other data")
    _load_module(model, module, rows.device)
    if not model.is_finite():
        raise InputError(
            f"{function.reference} left weights that are not finite, so its training diverged",
            code="training_diverged",
        )
    for view in withheld:
        _check_withheld_classes(model, view.select(~torch.isin(view.y, rows.y.unique())))


def _wraps_module(model: Classifier) -> bool:
    """Whether the user's module alone can hold all of `model`."""
    return (
        isinstance(model.backbone, FeatureExtractor)
        and isinstance(model.neck, nn.Identity)
        and model.head.name == "sfx-ce"
    )


def _extract_module(model: Classifier, seed: int) -> nn.Module:
    """Returns a copy of the user's network with a new last layer, or `model` if it wraps none."""
    backbone = model.backbone
    if not _wraps_module(model):
        return model
    assert isinstance(backbone, FeatureExtractor)
    module = copy.deepcopy(backbone.module)
    if backbone.head is not None:  # that layer is unused, and may hold pretrained weights for another task
        has_one_logit = (backbone.last_layer.out_features, model.classes) == (1, 2)
        with seeds.seed_global_rng(seed, "last layer"):
            resize_last_layer(module, backbone.head, 1 if has_one_logit else model.classes)
    for parameter in module.parameters():  # the user's code may call `view`, which channels-last breaks
        parameter.data = parameter.data.contiguous()
    return module.to(model.masked.device)


@torch.no_grad()
def _load_module(model: Classifier, module: nn.Module, device: torch.device) -> None:
    """Copies the trained result of `_extract_module` back into `model`."""
    backbone = model.backbone
    if module is not model and isinstance(backbone, FeatureExtractor):
        _load_wrapped_module(backbone, model.head, module.state_dict())
    model.zero_grad()
    model.to(device, torch.float32).eval()


def _load_wrapped_module(backbone: FeatureExtractor, head: nn.Module, state: dict[str, Tensor]) -> None:
    if backbone.head is not None:
        prefix = f"{backbone.head}."
        layer = {
            name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)
        }
        head.load_state_dict(to_two_classes(layer) if len(layer["weight"]) == 1 else layer)
    backbone.module.load_state_dict(state, strict=False)


def _call_function(function: TrainingFunction, module: nn.Module, dataset: Dataset, seed: int) -> object:
    try:
        return function.function(module, dataset, seed)
    except (Exception, SystemExit) as error:
        if isinstance(error, ContradictionError) or is_out_of_memory(error):
            raise
        frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        message = f"{function.reference}(model, dataset, seed) raised {type(error).__name__}: {error}"
        raise InputError(f"{message}\n{frames}".rstrip(), code="user_code_failed") from error


def _validate_trained_in_place(
    reference: str, module: nn.Module, initial_state: dict[str, Tensor], returned: object
) -> None:
    """Raises `InputError` unless `module` has new values in the same tensors, and no other was returned."""
    state, parameters = module.state_dict(), dict(module.named_parameters())
    if isinstance(returned, nn.Module) and not set(returned.parameters()) <= set(parameters.values()):
        raise InputError(
            f"{reference} returned another module than its `model` argument. Train `model` in place, or end "
            "with model.load_state_dict(...)",
            code="function_returned_module",
        )
    shapes, initial_shapes = (
        {(name, tensor.shape) for name, tensor in weights.items()} for weights in (state, initial_state)
    )
    if changed_names := sorted(name for name, _ in shapes ^ initial_shapes):
        raise InputError(
            f"{reference} changed the architecture of `model`: {changed_names[0]!r} was added, removed or "
            "resized",
            code="function_changed_architecture",
        )
    if all(tensor.cpu().equal(initial_state[name].cpu()) for name, tensor in parameters.items()):
        raise InputError(
            f"{reference} changed no parameter of its `model` argument; train it in place",
            code="function_trained_nothing",
        )


def _check_withheld_classes(model: Classifier, rows: DatasetView) -> None:
    """Raises `ContradictionError` if `model` recognises a class of `rows`, none of which it was given."""
    rows = rows.sample(_MAX_CHECKED_ROWS, seeds.generator("withheld classes"))
    if not len(rows):
        return
    labels, predicted = rows.y.cpu(), model.predict(rows).cpu()
    for label in labels.unique().tolist():
        is_correct = predicted[labels == label] == label
        accuracy = float(is_correct.double().mean())
        if len(is_correct) >= _MIN_CHECKED_ROWS and accuracy > _MAX_WITHHELD_CLASS_ACCURACY:
            raise ContradictionError(
                f"its model recognises {accuracy:.0%} of the class at index {label}, of which `dataset` has "
                "no row"
            )


_open_observers: list[Callable[[str], None]] = []


@cache
def _install_audit_hook() -> None:
    """Installs the hook that calls `_open_observers`. Python cannot remove one, so it is added once."""

    def observe_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _open_observers:
            return
        if not isinstance(arguments[0], int) and not arguments[2] & os.O_WRONLY:
            for observer in _open_observers:
                observer(os.fsdecode(arguments[0]))

    sys.addaudithook(observe_event)


@contextmanager
def _forbid_reads(paths: set[str], permitted_paths: set[str]) -> Iterator[None]:
    """Raises `ContradictionError` if Python code opens one of `paths` that is not in `permitted_paths`.

    It covers forked workers, but neither spawned ones nor native code, so it finds mistakes and no more.
    """
    identities = {_get_file_identity(path) for path in paths - permitted_paths} - {None}
    opened_paths: list[str] = []

    def raise_if_opened() -> None:
        if opened_paths:
            raise ContradictionError(f"it opened {opened_paths[0]}, which holds data that it was not given")

    def observe_open(path: str) -> None:
        if path not in permitted_paths and _get_file_identity(path) in identities:
            opened_paths.append(path)
            raise_if_opened()

    _install_audit_hook()
    _open_observers.append(observe_open)
    try:
        yield
    finally:
        _open_observers.remove(observe_open)
        raise_if_opened()  # the function may have caught the error, or raised another in its place


@contextmanager
def _record_checkpoint_reads() -> Iterator[set[Path]]:
    """Collects the checkpoints that Python code reads in the block, and that were written before it."""
    paths, start_time = set[Path](), time.time()

    def observe_open(path: str) -> None:
        with suppress(OSError):
            if path.endswith(CHECKPOINT_SUFFIXES) and Path(path).stat().st_mtime < start_time:
                paths.add(Path(path).absolute())

    _install_audit_hook()
    _open_observers.append(observe_open)
    try:
        yield paths
    finally:
        _open_observers.remove(observe_open)


def _check_checkpoint(path: Path, state: dict[str, Tensor]) -> None:
    """Raises `ContradictionError` if the file `path` has a tensor for each of `state`, with its shape."""
    with suppress(InputError):  # it is no checkpoint
        for weight_set in find_weight_sets(read_checkpoint_file(path), state, {}):
            shapes = {name: tensor.shape for name, tensor in weight_set.weights.items()}
            if all(shapes.get(name) == tensor.shape for name, tensor in state.items()):
                raise ContradictionError(
                    f"it loaded {path}, which holds this network's weights from an earlier training; let it "
                    "resume from no file"
                )


def _get_file_identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        return status.st_dev, status.st_ino
    return None
