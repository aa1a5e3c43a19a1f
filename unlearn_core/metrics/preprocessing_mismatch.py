"""Tests whether labelled images fit a trained model better under another common preprocessing.

`forget`, `audit` and sweeps all call `select_sample` and then `find_preprocessing_mismatch`.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.data.catalog import SHARD_ROWS, SampleTable, Shard
from unlearn_core.data.dataset_view import DatasetView, rank_in_class
from unlearn_core.data.images.decoding import decode_square, stack_images
from unlearn_core.data.images.preprocessing import (
    IMAGENET_PREPROCESSING,
    ExifMode,
    ImagePreprocessing,
    PreprocessingOverrides,
    format_flags,
    to_image_size,
)
from unlearn_core.data.io.encoded_images import EncodedImages, build_unreadable_error
from unlearn_core.metrics.confusion import SparseConfusionMatrix
from unlearn_core.metrics.permutation import find_permutation
from unlearn_core.models.classifier import Classifier, predict_classes

MAX_SAMPLE_ROWS = 512
_MAX_SAMPLE_BLOCKS = 16
"""The sample comes from this many runs of `SHARD_ROWS` rows, since some containers cannot seek."""
_SCREENING_STAGES = ((32, 5), (128, 2))
"""For each stage, the number of rows and the number of candidates that go on."""
_MAX_STEPS = 5
_MIN_MARGIN_OVER_CHANCE, _MAX_MINORITY_FRACTION = 0.15, 0.4
_COMMON_STATISTICS = (
    ((0.0,), (1.0,)),  # a network that normalises inside, or not at all
    ((0.5,), (0.5,)),
    (IMAGENET_PREPROCESSING.mean, IMAGENET_PREPROCESSING.std),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10's, as they are most often copied
    ((0.1307,), (0.3081,)),  # MNIST's
    ((0.0,), (0.00392157,)),  # values from 0 to 255
    ((0.485, 0.458, 0.408), (0.00392157,)),  # Caffe's: ImageNet's mean, subtracted from values up to 255
)
_SCALING_FIELDS = ("size", "channel_order", "mean", "std")
_OPTION_GROUPS = (("size",), ("crop_mode",), ("crop",), ("exif",), ("channel_order",), ("mean", "std"))
"""The fields of `ImagePreprocessing` that the search changes together."""


@dataclass(frozen=True)
class _Threshold:
    """A difference counts if it reaches `min_z_score` and either of the two effect sizes."""

    min_loss_reduction: float
    """As a fraction of the baseline's loss. This detects a few new errors of an accurate model."""
    min_accuracy_gain: float
    min_z_score: float


_MISMATCH = _Threshold(0.2, 0.05, 3.09)  # one-sided p = 0.001
_SEARCH_STEP = _Threshold(0.05, 0.02, 1.64)  # one-sided p = 0.05


@dataclass(frozen=True)
class PreprocessingMismatch:
    """The options with which a model is significantly more accurate. Accuracies are means over classes."""

    options: dict[str, Any]
    """The entries of `ImagePreprocessing.to_options` that differ from the stated preprocessing."""
    stated_accuracy: float
    best_accuracy: float
    row_count: int
    class_order: list[int] | None
    """The class of each output, if that order explains the errors as well as `options` do."""

    def format_message(self, class_names: Sequence[str], is_imported: bool) -> str:
        """Returns the error message: with flags of `import` if `is_imported`, and else with sweep keys."""
        message = (
            f"the model seems to expect another preprocessing: on {self.row_count} labelled images its "
            f"accuracy is {self.stated_accuracy:.1%} with the stated one, and {self.best_accuracy:.1%} with "
            "the other. "
        )
        if "std" in self.options:
            message += "Similar means and deviations fit alike, so compare with its training script. "
        message += f"If that is how it was trained, {_format_remedy(self.options, is_imported)}"
        if self.class_order:
            remedy = _format_remedy({"classes": [class_names[i] for i in self.class_order]}, is_imported)
            message += f". The labels also look like a permutation of the model's answers: if so, {remedy}"
        return message


def _format_remedy(options: dict[str, Any], is_imported: bool) -> str:
    if is_imported:
        return f"import it again with {format_flags(options)}"
    return "set " + ", ".join(
        f"model.{'preprocess.' * (name in PreprocessingOverrides.model_fields)}{name}: {json.dumps(value)}"
        for name, value in options.items()
    )


def select_sample(
    listing: SampleTable, labels: np.ndarray, deleted_classes: Collection[int]
) -> tuple[Sequence[Shard], np.ndarray]:
    """Returns the shards and labels of a class-balanced sample of at most `MAX_SAMPLE_ROWS` rows.

    Args:
        listing: The images.
        labels: [n] the model's class for each row of `listing`.
        deleted_classes: Classes that the model no longer predicts, whose rows are excluded.
    """
    indices = np.flatnonzero(~np.isin(labels, list(deleted_classes)))
    if len(indices) > _MAX_SAMPLE_BLOCKS * SHARD_ROWS:
        starts = np.linspace(0, len(indices) - SHARD_ROWS, _MAX_SAMPLE_BLOCKS).astype(int)
        indices = indices[(starts[:, None] + np.arange(SHARD_ROWS)).ravel()]
    ranks = rank_in_class(torch.from_numpy(labels[indices]), seeds.generator("preprocessing"))
    indices = np.sort(indices[ranks.argsort(stable=True)[:MAX_SAMPLE_ROWS].numpy()])
    return listing.select(indices).shards, labels[indices]


def find_preprocessing_mismatch(
    model: Classifier, pixels: ImagePreprocessing, shards: Sequence[Shard], labels: np.ndarray
) -> PreprocessingMismatch | None:
    """Searches resizing, EXIF handling, channel order and normalisation for a better fit than `pixels`.

    Args:
        model: A trained single-label classifier, with its backbone.
        pixels: Its stated preprocessing.
        shards: The images from `select_sample`.
        labels: Their classes. With one class the result is None, since a model may well give one constant
            prediction for inputs that are out of its range.
    """
    class_count = len(np.unique(labels))
    if class_count < 2:
        return None
    search = _PreprocessingSearch(model, pixels, shards, torch.from_numpy(labels))
    stated_fit = search.evaluate(pixels)
    if stated_fit.accuracy == 1:
        return None
    best = search.find_best()
    best_fit, min_accuracy = search.evaluate(best), 1 / class_count + _MIN_MARGIN_OVER_CHANCE
    is_more_accurate = best_fit.accuracy > max(stated_fit.accuracy, min_accuracy)
    if not (is_more_accurate and best_fit.is_better_than(stated_fit, _MISMATCH)):
        return None
    options = {name: value for name, value in best.to_options().items() if value != pixels.to_options()[name]}
    confusion = SparseConfusionMatrix(labels, labels, stated_fit.predicted.numpy(), np.ones_like(labels))
    permutation, class_order = find_permutation(confusion, model.classes), None
    if permutation and permutation.accuracy_after > best_fit.accuracy - _MISMATCH.min_accuracy_gain:
        class_order = permutation.compute_class_order(model.classes)
    return PreprocessingMismatch(options, stated_fit.accuracy, best_fit.accuracy, len(labels), class_order)


@dataclass(frozen=True)
class _FitQuality:
    """A model's results on the sample under one preprocessing."""

    losses: Tensor
    """[n] from `_compute_losses`."""
    predicted: Tensor
    accuracy: float

    def is_better_than(self, baseline: "_FitQuality", threshold: _Threshold) -> bool:
        """Whether the accuracy is no lower, and a paired sign-flip test shows the loss to be lower."""
        reductions, gain = baseline.losses - self.losses, self.accuracy - baseline.accuracy
        is_large = (
            gain >= threshold.min_accuracy_gain
            or reductions.sum() >= threshold.min_loss_reduction * baseline.losses.sum()
        )
        return bool(gain >= 0 and is_large and reductions.sum() > threshold.min_z_score * reductions.norm())


def _compute_losses(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Returns each row's Brier score [n], at the temperature that minimises their sum under `weights`.

    Without the temperature, any preprocessing that only raises the contrast would lower the loss of an
    underconfident model. The Brier score is bounded, so a few mislabelled rows cannot decide the test.
    The mean margin is scaled to at most 4, so that small margins count even where predictions are right.
    """
    scores = scores.nan_to_num(0, 0, 0)
    scores = scores - scores.amax(1, keepdim=True)
    mean_margin = (-scores.topk(2).values[:, 1] @ weights / weights.sum()).clamp(min=1e-12)
    targets = F.one_hot(labels, scores.shape[1])
    losses = torch.stack(
        [
            ((scores * scale / mean_margin).softmax(1) - targets).square().sum(1)
            for scale in torch.logspace(-6, 2, 17, base=2)
        ]
    )
    return losses[(losses @ weights).argmin()]


class _PreprocessingSearch:
    """Coordinate descent over two groups of options: those that decode an image, and those that scale it.

    Every candidate is screened on a few rows, and only the best are evaluated on the whole sample.
    """

    def __init__(
        self, model: Classifier, stated: ImagePreprocessing, shards: Sequence[Shard], labels: Tensor
    ) -> None:
        self._model, self._stated, self._labels = model, stated, labels
        self._decoders = [decoder for shard in shards for decoder in _build_decoders(shard)]
        self._all_rows = tuple(range(len(labels)))
        self._scores: dict[object, Tensor] = {}
        self._decode = lru_cache(4)(self._decode_uncached)
        self.evaluate = cache(self._evaluate_uncached)

    def find_best(self) -> ImagePreprocessing:
        """Returns the best preprocessing found, with no more changes to the stated one than it needs."""
        best = self._stated
        for _ in range(_MAX_STEPS):
            better = self._select_better(best, self._list_decodings(best))
            better += self._select_better(best, self._list_scalings(best))
            if not better:
                break
            best = min(better, key=lambda pixels: float(self.evaluate(pixels).losses.sum()))
        for names in _OPTION_GROUPS:
            reverted = best.model_copy(update={name: getattr(self._stated, name) for name in names})
            if not self.evaluate(best).is_better_than(self.evaluate(reverted), _SEARCH_STEP):
                best = reverted
        return best

    def _list_decodings(self, pixels: ImagePreprocessing) -> Iterator[ImagePreprocessing]:
        resizings = [*product(("center", "squash"), (self._stated.crop, 1.0, 0.875)), ("border", 1.0)]
        for (crop_mode, crop), exif in product(resizings, self._list_exif_modes(pixels)):
            yield pixels.model_copy(update={"crop_mode": crop_mode, "crop": crop, "exif": exif})

    def _list_exif_modes(self, pixels: ImagePreprocessing) -> list[ExifMode]:
        """Returns `pixels.exif`, and the other mode if a better fit under it would be evidence.

        A model that was trained on some sideways images is still more accurate on them when they are upright.
        So the other mode must double the accuracy on the tagged images, unless their tags are applied by
        default and they are too many to be a minority of the training data.
        """
        other = pixels.model_copy(update={"exif": "ignore" if pixels.exif == "apply" else "apply"})
        images, other_images = (self._load_images(option, self._all_rows) for option in (pixels, other))
        is_tagged = (images != other_images).flatten(1).any(1)
        hit_count, other_hit_count = (
            int((self.evaluate(option).predicted == self._labels)[is_tagged].sum())
            for option in (pixels, other)
        )
        is_common = pixels.exif == "apply" and is_tagged.float().mean() > _MAX_MINORITY_FRACTION
        return [pixels.exif, other.exif] if is_common or other_hit_count > 2 * hit_count else [pixels.exif]

    def _list_scalings(self, pixels: ImagePreprocessing) -> Iterator[ImagePreprocessing]:
        stated = self._stated
        # Small images keep their size.
        sizes = (stated.size, to_image_size(tuple(self._decode(stated, self._all_rows).shape[1:3])))
        min_std = 0.9 * min(stated.std) if _has_unconverged_batch_norm(self._model) else 0
        statistics = [(mean, std) for mean, std in _COMMON_STATISTICS if min(std) >= min_std]
        for size, (mean, std) in product(sizes, ((stated.mean, stated.std), *statistics)):
            mean, std = (values * (3 // len(values)) for values in (mean, std))
            # Scripts that read BGR list the statistics in either order.
            for order, step in (("rgb", 1), ("bgr", 1), ("bgr", -1))[: stated.channels]:
                changes = {"size": size, "channel_order": order, "mean": mean[::step], "std": std[::step]}
                yield pixels.model_copy(update=changes).with_channels(stated.channels)

    def _select_better(
        self, current: ImagePreprocessing, candidates: Iterator[ImagePreprocessing]
    ) -> list[ImagePreprocessing]:
        """Returns those of the most promising `candidates` that are better than `current` on all rows."""
        finalists, fit = list(candidates), self.evaluate(current)
        for row_count, survivor_count in _SCREENING_STAGES:
            finalists = self._screen_candidates(current, finalists, row_count)[:survivor_count]
        return [pixels for pixels in finalists if self.evaluate(pixels).is_better_than(fit, _SEARCH_STEP)]

    def _screen_candidates(
        self, current: ImagePreprocessing, candidates: Sequence[ImagePreprocessing], row_count: int
    ) -> list[ImagePreprocessing]:
        """Returns the candidates with a lower loss than `current` on `row_count` rows, lowest first."""
        rows, weights = _select_screening_rows(self.evaluate(current).losses, row_count)

        def estimate_loss(pixels: ImagePreprocessing) -> float:
            scores = self._compute_scores(pixels, rows)
            return float(_compute_losses(scores, self._labels[list(rows)], weights) @ weights)

        # Candidates with equal losses are equivalent on these images, and the first stands for them.
        by_loss = {estimate_loss(pixels): pixels for pixels in reversed(candidates)}
        return [by_loss[loss] for loss in sorted(by_loss) if loss < estimate_loss(current)]

    def _evaluate_uncached(self, pixels: ImagePreprocessing) -> _FitQuality:
        scores, labels = self._compute_scores(pixels, self._all_rows), self._labels
        is_correct = (predict_classes(scores) == labels).double()
        accuracy = float((labels.bincount(is_correct) / labels.bincount()).nanmean())
        return _FitQuality(
            _compute_losses(scores, labels, torch.ones(len(labels))), predict_classes(scores), accuracy
        )

    def _compute_scores(self, pixels: ImagePreprocessing, rows: tuple[int, ...]) -> Tensor:
        """Returns the model's scores [len(rows), C], which are NaN if it cannot take `pixels.size`."""
        images = self._load_images(pixels, rows)
        # Many decodings give the same images, as all EXIF modes do for files without tags.
        key = (
            hashlib.sha256(images.numpy().data).digest(),
            *(getattr(pixels, name) for name in _SCALING_FIELDS),
        )
        if key not in self._scores:
            labels = self._labels[list(rows)].to(self._model.masked.device)
            try:
                self._scores[key] = (
                    self._model.over(DatasetView.from_array(images, labels, pixels)).float().cpu()
                )
            except (RuntimeError, ValueError, AssertionError):
                if pixels.size == self._stated.size:
                    raise
                self._scores[key] = torch.full((len(rows), self._model.classes), torch.nan)
        return self._scores[key]

    def _load_images(self, pixels: ImagePreprocessing, rows: tuple[int, ...]) -> Tensor:
        """Returns uint8 images [len(rows), side, side, 3], shared by options that decode them alike."""
        unscaled = pixels.model_copy(update={name: getattr(self._stated, name) for name in _SCALING_FIELDS})
        if pixels.crop_mode == "border":  # which pads with the mean colour
            unscaled = pixels.model_copy(update={"size": self._stated.size})
        return self._decode(unscaled, rows)

    def _decode_uncached(self, pixels: ImagePreprocessing, rows: tuple[int, ...]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(lambda row: self._decoders[row](pixels), rows))
        return torch.from_numpy(stack_images(images, pixels))


def _has_unconverged_batch_norm(model: Classifier) -> bool:
    """Whether a running variance retains over 0.1% of its initial value of 1, after a very short training.

    That overestimates the variance, so a smaller `std` than the model was trained with raises its accuracy.
    """
    return any(
        1e-3 < (1 - layer.momentum) ** int(layer.num_batches_tracked) < 1
        for layer in model.modules()
        if isinstance(layer, nn.BatchNorm2d) and layer.momentum and layer.num_batches_tracked is not None
    )


def _select_screening_rows(losses: Tensor, row_count: int) -> tuple[tuple[int, ...], Tensor]:
    """Returns at most `row_count` rows, with weights under which they stand for all rows.

    Half come from the rows with the highest `losses`, since only those can improve.
    """
    quota, generator = row_count // 2, seeds.generator("screening", row_count)
    high_loss_count = min(max(quota, int((losses > 0.5).sum())), len(losses) // 2)
    rows, weights = [], []
    for stratum in losses.argsort(descending=True, stable=True).tensor_split([high_loss_count]):
        selected = stratum[torch.randperm(len(stratum), generator=generator)[:quota]].tolist()
        rows += selected
        weights += [len(stratum) / len(selected)] * len(selected)
    return tuple(rows), torch.tensor(weights)


def _build_decoders(shard: Shard) -> list[Callable[[ImagePreprocessing], Image.Image]]:
    """Returns a function for each row of `shard` that decodes it. Image files are read only once."""
    if isinstance(shard, EncodedImages):
        files = sorted(shard.map_files(lambda content, name: partial(decode_square, content, name)))
        if problems := [file.problem for file in files if file.problem]:
            raise build_unreadable_error(problems)
        return [file.value for file in files if callable(file.value)]
    read_shard = lru_cache(1)(shard.read)

    def decode_row(row: int, pixels: ImagePreprocessing) -> Image.Image:
        return Image.fromarray(read_shard(pixels)[0][row])

    return [partial(decode_row, row) for row in range(len(shard))]
