"""Opens a sweep's data, holds out its validation rows, and applies exclusions."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from orchestration.config.document import KeyPath
from orchestration.config.variants import SweepVariant
from orchestration.planning.data.content_cache import CachedContentComparer, ContentCache
from orchestration.planning.data.locations import (
    locate_read_errors,
    open_file_system,
    resolve_data_location,
    resolve_local_file,
    resolve_path_or_uri,
)
from orchestration.planning.data.parallel import ParallelMap, map_in_threads
from orchestration.planning.data.row_number_lists import RowNumberListRegistry, build_stale_list_error
from orchestration.planning.data.scan_cache import ScanCache
from orchestration.planning.data.sweep_dataset import SweepDataset
from orchestration.store.backends.node_cache import get_cache_root
from orchestration.store.records import Store, hash_json
from unlearn_core.data.catalog import Catalog, SampleTable
from unlearn_core.data.class_names import ClassNameIndex, build_class_index
from unlearn_core.data.columns import ColumnNames
from unlearn_core.data.exclusion import Exclusion, exclude_rows
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.sample_lists import DeletionListError, SampleList
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.intensity_range import infer_intensity_range
from unlearn_core.data.io.containers import ContainerImages
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.data.io.filesystem import ImageFiles
from unlearn_core.data.io.unreadable_images import drop_unreadable_images, report_all_unreadable
from unlearn_core.data.poisoning import poison_dataset
from unlearn_core.data.sources import DataLocation, DataSource, ReadOptions, open_source
from unlearn_core.data.sources.base import build_catalog
from unlearn_core.deletion.previous_deletions import validate_deleted_names
from unlearn_core.errors import InputError, format_names
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.models.checkpoints.loader import Weights

_DIRECTORY_FORMATS = {"table": ("Arrow", "labels file", "Parquet"), "webdataset": ("webdataset",)}


@dataclass(frozen=True)
class PreloadedInputs:
    """The inputs of a single request, which its command has opened already."""

    data: DataSource
    """Its labels are the model's classes, and its training split has no previously deleted row."""
    model_directory: ModelDirectory
    trains_backbone: bool = False
    """Whether the user's function trains the whole network, so that cached features are of no use."""


@dataclass(frozen=True)
class _ResolvedSource:
    source: DataSource
    catalog: Catalog
    exclusion: Exclusion | None = None
    carries_deletions: bool = False
    exclusion_ledger: ContentLedger | None = None


def _read_sample_list(variant: SweepVariant, keys: KeyPath) -> SampleList:
    path, version = resolve_local_file(variant.root, keys)
    sample_list = SampleList.read(path, variant.sweep.data.columns)
    return replace(sample_list, source=resolve_path_or_uri(variant.root, keys)) if version else sample_list


def _resolve_comparison_preprocessing(variant: SweepVariant, catalog: Catalog) -> ImagePreprocessing | None:
    """Returns a preprocessing with the intensity range of `catalog`, for use before the model's is known."""
    if catalog.width:
        return None
    pixels, overrides, reader = (
        ImagePreprocessing(size=1),
        variant.sweep.model.preprocess,
        catalog.train.reader,
    )
    pixels = overrides.apply_to(pixels) if overrides else pixels
    return (
        infer_intensity_range(pixels, reader, catalog.train.rows)
        if isinstance(reader, EncodedImages)
        else pixels
    )


def _create_cache_directory() -> Path:
    get_cache_root().mkdir(parents=True, exist_ok=True)
    return get_cache_root()


class DatasetResolver:
    """Opens each data source once, however many variants use it.

    Args:
        store: Holds the digests and scans of earlier runs.
        prepared: Replaces the data and the model directory that the sweep file names.
        parallel_map: Reads images on workers.
        dry_run: Whether to write nothing, and to read only the data needed to describe the plan.
        applies_requests: False if only feature caches are built, so that no duplicates are searched for.
    """

    def __init__(
        self,
        store: Store,
        prepared: PreloadedInputs | None = None,
        parallel_map: ParallelMap = map_in_threads,
        dry_run: bool = False,
        applies_requests: bool = True,
    ) -> None:
        self.store, self.prepared, self.applies_requests = store, prepared, applies_requests
        self._resolved_sources: dict[str, _ResolvedSource] = {}
        self._row_number_registry = RowNumberListRegistry(store)
        self._content_cache, self.scan_cache = (
            ContentCache(store, parallel_map, dry_run),
            ScanCache(store, parallel_map, dry_run),
        )
        self.control_weights: Sequence[Weights] = ()
        """Of models that a single request has retrained already, which replace the brief controls."""
        self.warnings: list[str] = []
        self.local_directories: list[str] = []
        """The local image directories, which every worker must be able to read."""

    def open_dataset(
        self,
        variant: SweepVariant,
        output_names: ClassNameIndex | None,
        metadata: ModelMetadata | None = None,
    ) -> SweepDataset:
        """Opens the data of `variant`, and rejects data that is too small to train and validate on.

        Args:
            variant: One combination of the sweep file's values.
            output_names: The class names of an already trained model, or None to use the data's classes.
            metadata: A model directory's metadata. All of its deletions are excluded from the data.
        """
        data_config, root = variant.sweep.data, variant.root
        applied_after_reading = {"validation", "poison", *(() if data_config.exclude else ("superclasses",))}
        # A table's numbered labels are the model's outputs, unless they are sub-classes.
        classes = (
            list(output_names.names)
            if output_names and not (data_config.superclasses or data_config.features)
            else []
        )
        cache_key = hash_json([data_config.model_dump(exclude=applied_after_reading), classes])
        if cache_key not in self._resolved_sources:
            resolved = self._read_source(variant, classes)
            resolved = self._drop_excluded_rows(variant, resolved) if data_config.exclude else resolved
            resolved = self._drop_unreadable_rows(resolved) if data_config.skip_unreadable else resolved
            self._resolved_sources[cache_key] = resolved
        resolved = self._resolved_sources[cache_key]
        catalog, exclusions = resolved.catalog, [resolved.exclusion] if resolved.exclusion else []
        if data_config.exclude and variant.sweep.model.may_have_seen_data:
            self.warnings.append(
                "The model's own weights may have been trained on what data.exclude names. "
                "That is only left out of this sweep, and no export records it as deleted."
            )
        if metadata and metadata.deleted and not self.prepared:
            with root.locate_errors("model", "from"):
                exclusions.append(self._exclude_deleted_rows(catalog, resolved.source, metadata, variant))
            catalog = exclusions[-1].remaining
        if data_config.superclasses:
            with root.locate_errors("data", "superclasses"):
                catalog = catalog.with_superclasses(data_config.superclasses)
        if output_names and not self.prepared:
            with root.locate_errors("model", "classes"):
                catalog = catalog.with_outputs(output_names)
        dataset = SweepDataset(
            resolved.source,
            catalog,
            data_config.validation,
            variant.sweep.model.train is None,
            resolved.exclusion,
            resolved.carries_deletions,
            [exclusion.digests for exclusion in exclusions],
            resolved.exclusion_ledger,
        )
        if data_config.poison:
            with root.locate_errors("data", "poison"):
                if dataset.arrives_trained:
                    raise InputError(
                        "planted rows act through training, so the model needs a recipe", code="needs_recipe"
                    )
                poisoned = poison_dataset(catalog, dataset.labels[0][2] == 1, data_config.poison)
            dataset = replace(dataset, catalog=poisoned.catalog, planted=poisoned, unpoisoned=catalog)
        train, validation = dataset.splits
        _, _, test_is_held_out = dataset.labels[1]
        if len(train.rows.y.unique()) < 2:
            raise root.create_error(
                ["data"],
                f"the training split of {dataset.source} must hold at least two classes",
                code="too_few_classes",
            )
        if not len(validation.rows):
            raise root.create_error(
                ["data"],
                "nothing can be held out for validation without emptying a class",
                code="no_validation_rows",
            )
        if test_is_held_out.all():
            raise root.create_error(
                ["data"],
                f"data.validation {data_config.validation:g} leaves no test rows in {dataset.source}",
                code="no_test_rows",
            )
        self._warn_about_test_duplicates(dataset)
        return dataset

    def open_auxiliary_source(
        self, variant: SweepVariant, keys: KeyPath, classes: Sequence[str]
    ) -> DataSource:
        """Opens the data whose path is at `keys`, with the read options of the sweep's own data."""
        data_config = variant.sweep.data
        columns = ColumnNames.from_overrides(data_config.columns.model_dump(exclude_unset=True), {})
        location = resolve_data_location(
            variant.root, keys, is_directory=False, download=bool(data_config.features)
        )
        return self._open_source(variant, location, columns, classes)

    def load_sample_list(self, variant: SweepVariant, keys: KeyPath, data: DataSource) -> SampleList:
        """Reads a list of samples or groups that the sweep file names.

        Args:
            variant: One combination of the sweep file's values.
            keys: The location of the list's path in the sweep file.
            data: The data to which the list will be applied.
        """
        sample_list = _read_sample_list(variant, keys)
        self._validate_row_numbers(sample_list, data)
        return sample_list

    def create_comparer(self, pixels: ImagePreprocessing | None) -> CachedContentComparer:
        """Returns a comparer for images with the levels of `pixels`, or for vectors."""
        return CachedContentComparer(pixels, self._content_cache)

    def get_shard_digests(self, listing: SampleTable) -> list[str]:
        """Returns the digest of each shard of `listing`. Unchanged files are not read again."""
        return self._content_cache.get_shard_digests(listing)

    def save_caches(self) -> None:
        """Stores the new digests and the records of row-number lists. A dry run does not call this."""
        self._content_cache.save()
        self._row_number_registry.save()

    def report_all_unreadable(self) -> AbstractContextManager[None]:
        """Replaces the error for one shard's unreadable images with one that lists those of all shards."""
        listings = [
            part
            for resolved in self._resolved_sources.values()
            for part in (resolved.catalog.train, resolved.catalog.test)
        ]
        return report_all_unreadable(
            lambda: listings, self._content_cache.find_unreadable_images, "data.skip_unreadable=true"
        )

    def _read_source(self, variant: SweepVariant, classes: Sequence[str]) -> _ResolvedSource:
        if self.prepared:
            return _ResolvedSource(self.prepared.data, build_catalog(self.prepared.data))
        data_config, root = variant.sweep.data, variant.root
        keys = ("data", data_config.source)
        with locate_read_errors(root, keys):
            location = (
                DataLocation(data_config.name)
                if data_config.name
                else resolve_data_location(root, keys, bool(data_config.folder), bool(data_config.features))
            )
            source = self._open_source(
                variant,
                location,
                data_config.columns,
                classes,
                _DIRECTORY_FORMATS.get(data_config.source, ()),
            )
            if data_config.features and source.width is None:
                raise InputError(
                    f"{source.name} holds images, not vectors; name it in data.table", code="needs_vectors"
                )
            if (data_config.table or data_config.webdataset) and source.width:
                raise InputError(
                    f"{source.name} holds vectors, so name it in data.features", code="needs_images"
                )
            catalog = build_catalog(source)
        self.warnings += source.warnings
        if source.test is None and not data_config.features:
            missing_part = "test folder" if data_config.folder else "test split"
            self.warnings.append(
                f"{source.name} has no {missing_part}, so a fixed fifth of it is the test part."
            )
        return _ResolvedSource(source, catalog)

    def _open_source(
        self,
        variant: SweepVariant,
        location: DataLocation,
        columns: ColumnNames,
        classes: Sequence[str],
        directory_formats: Sequence[str] = (),
    ) -> DataSource:
        data_config, root = variant.sweep.data, variant.root
        is_main_source = location.name == (
            data_config.name or resolve_path_or_uri(root, ("data", data_config.source))
        )
        options = ReadOptions(
            columns,
            classes,
            labels_file=resolve_local_file(root, ("data", "labels"))[0]
            if data_config.labels and is_main_source
            else None,
            downloads=root.find_deepest(["data", "root"])[0].base_directory
            / Path(data_config.root).expanduser(),
            scratch=_create_cache_directory,
            input_kind="vectors" if data_config.features else None if data_config.folder else "images",
            scan=partial(self.scan_cache.scan_files, location.name),
            open_filesystem=open_file_system,
        )
        source = open_source(location, options, directory_formats)
        reader = next(part.reader for part in (source.train, source.test) if part is not None)
        if isinstance(reader, ImageFiles | ContainerImages) and not reader.root.startswith("s3://"):
            self.local_directories.append(reader.root)
        return source

    def _drop_unreadable_rows(self, resolved: _ResolvedSource) -> _ResolvedSource:
        """Drops the unreadable images of `resolved`. Unlike excluded rows, they never count as deleted."""
        catalog, name = resolved.catalog, resolved.source.name
        if name in self.scan_cache.unhashed_sources:
            return resolved
        (train, test), warnings = drop_unreadable_images(
            name,
            (catalog.train, catalog.test),
            ("", "" if catalog.one_id_space else catalog.test_directory),
            self._content_cache.find_unreadable_images,
        )
        self.warnings += warnings
        return replace(resolved, catalog=replace(catalog, train=train, test=test))

    def _warn_about_test_duplicates(self, dataset: SweepDataset) -> None:
        if (
            self.prepared or dataset.source in self.scan_cache.unhashed_sources
        ):  # `forget` excludes them itself
            return
        if duplicate_count := self._content_cache.count_test_duplicates(dataset.catalog):
            self.warnings.append(
                f"{duplicate_count:,} of the {len(dataset.catalog.test):,} test rows of {dataset.source} are "
                "identical to a training row, so test scores count some rows that are not unseen."
            )

    def _drop_excluded_rows(self, variant: SweepVariant, resolved: _ResolvedSource) -> _ResolvedSource:
        """Drops the rows that `data.exclude` names, in a sample list or a model directory's `deleted.csv`."""
        root, keys, source = variant.root, ("data", "exclude"), resolved.source
        previous_deletions, ledger = None, None
        with locate_read_errors(root, keys):
            try:
                sample_lists = [_read_sample_list(variant, keys)]
            except DeletionListError:
                previous_deletions = DeletionList.from_csv(
                    resolve_local_file(root, keys)[0].read_bytes(), resolve_path_or_uri(root, keys)
                )
                sample_lists = previous_deletions.to_sample_lists(resolve_path_or_uri(root, keys))
                ledger = ContentLedger.from_directory(resolve_local_file(root, keys)[0].parent)
            for sample_list in sample_lists:
                self._validate_row_numbers(
                    sample_list, source, previous_deletions.row_numbers_of if previous_deletions else None
                )
            exclusion = exclude_rows(
                resolved.catalog,
                source.name,
                sample_lists,
                previous_deletions or DeletionList(),
                variant.sweep.data.superclasses,
                self.create_comparer(_resolve_comparison_preprocessing(variant, resolved.catalog)),
                ledger.is_deleted if ledger else None,
            )
        self.warnings += _list_exclusion_warnings(exclusion, source.name)
        for full_table, remaining_table in (
            (resolved.catalog.train, exclusion.remaining.train),
            (resolved.catalog.test, exclusion.remaining.test),
        ):
            if isinstance(images := full_table.reader, ContainerImages):
                file_indices = np.unique(images.file[np.setdiff1d(full_table.rows, remaining_table.rows)])
                self.scan_cache.delete_scans(
                    source.name, [images.names[file_index] for file_index in file_indices]
                )
        return _ResolvedSource(
            source,
            exclusion.remaining,
            exclusion,
            carries_deletions=previous_deletions is not None,
            exclusion_ledger=ledger,
        )

    def _exclude_deleted_rows(
        self, catalog: Catalog, source: DataSource, metadata: ModelMetadata, variant: SweepVariant
    ) -> Exclusion:
        """Excludes the rows that `metadata` lists as deleted, so that no method trains on them again."""
        deleted, (first_entry, *other_entries) = metadata.excluded_from_training, variant.sweep.forget
        repeated_classes = set[str]()
        if (
            first_entry.classes and not other_entries
        ):  # a class that was only suppressed may be requested again
            names = build_class_index(metadata.classes)
            repeated_classes = {metadata.classes[names.find_index(name)] for name in first_entry.classes}
            deleted = deleted.model_copy(
                update={
                    "classes": [
                        class_name for class_name in deleted.classes if class_name not in repeated_classes
                    ]
                }
            )
        validate_deleted_names("the model", metadata, source, catalog.train)
        ledger = ContentLedger.from_directory(Path(resolve_path_or_uri(variant.root, ("model", "from"))))
        exclusion = exclude_rows(
            catalog,
            source.name,
            deleted.to_sample_lists("its deletions"),
            deleted,
            variant.sweep.data.superclasses,
            self.create_comparer(None if catalog.width else metadata.pixels),
            ledger.is_deleted if ledger else None,
            sorted(repeated_classes),
        )
        if exclusion.unmatched.subclasses and not variant.sweep.data.superclasses:
            raise InputError(
                "the model has had sub-classes deleted; set data.superclasses, so that they stay out",
                code="needs_superclasses",
            )
        self.warnings += _describe_duplicates(exclusion)
        self.warnings.append(f"{exclusion.rows:,} rows that the model has already deleted were left out.")
        return exclusion

    def _validate_row_numbers(
        self, sample_list: SampleList, data: DataSource, expected_fingerprint: str | None = None
    ) -> None:
        """Rejects a `sample_list` of row numbers that was written for another version of `data`."""
        if sample_list.kind != "id":
            return
        has_fingerprint = data.name not in self.scan_cache.unhashed_sources
        if has_fingerprint and expected_fingerprint and expected_fingerprint != data.fingerprint():
            raise build_stale_list_error(
                sample_list, data, "Give that version, or drop those rows from the data and the list"
            )
        if data.train is not None and data.train.ids_are_row_numbers:
            if has_fingerprint and not expected_fingerprint:
                self._row_number_registry.validate_list(sample_list, data)
            self.warnings.append(
                f"{data.name} has no ids, so the entries of {sample_list.source} were read as row numbers, "
                "from 0."
            )


def _list_exclusion_warnings(exclusion: Exclusion, source: str) -> list[str]:
    warnings, unmatched = [f"data.exclude left out {exclusion.rows:,} rows of {source}."], exclusion.unmatched
    if unmatched:
        names = [*unmatched.classes, *unmatched.subclasses, *unmatched.ids, *unmatched.groups]
        warnings.append(
            f"{len(names):,} of the entries of data.exclude matched nothing in {source}: "
            f"{format_names(names)}. No receipt will call them deleted."
        )
    return warnings + _describe_duplicates(exclusion)


def _describe_duplicates(exclusion: Exclusion) -> list[str]:
    ids = exclusion.duplicate_ids
    return (
        [f"{len(ids):,} duplicates of deleted rows were left out with them: {format_names(ids)}."]
        if ids
        else []
    )
