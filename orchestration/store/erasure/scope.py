"""Decides which records and sweeps are deleted with some shards, and which other data still needs."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from orchestration.store.data_notes import DataNote
from orchestration.store.inventory import StoredSweep, StoreInventory
from orchestration.store.records import get_record_kind


@dataclass(frozen=True)
class PurgeScope:
    """Everything that must be deleted with `shards`."""

    inventory: StoreInventory
    shards: Collection[str]
    """The digests of the shards to delete."""
    notes: Collection[DataNote]
    """The data versions to delete, entirely or partially."""
    deletes_whole_datasets: bool
    """Whether to delete them entirely. Otherwise, records of only their other shards are retained."""

    @cached_property
    def other_notes(self) -> list[DataNote]:
        return [note for note in self.inventory.notes.values() if note not in self.notes]

    @cached_property
    def sweeps(self) -> list[StoredSweep]:
        version_ids = {note.id for note in self.notes}
        return [sweep for sweep in self.inventory.sweeps if version_ids & sweep.data]

    @cached_property
    def other_sweeps(self) -> list[StoredSweep]:
        deleted_names = {sweep.name for sweep in self.sweeps}
        return [sweep for sweep in self.inventory.sweeps if sweep.name not in deleted_names]

    @cached_property
    def keys(self) -> set[str]:
        """The keys to delete, whether or not their records exist."""
        return self._shard_derived_keys | self.inventory.include_descendants(
            self._unreferenced_initial_weights
        )

    @cached_property
    def retained_keys(self) -> set[str]:
        """The keys that are known to belong to retained data, whether or not their records exist."""
        inventory = self.inventory
        intact_keys = inventory.include_ancestors(
            (self._externally_referenced_keys | inventory.entries.keys()) - self.keys
        )
        intact_keys -= self.keys
        retained_shards = {
            shard_digest for note in inventory.notes.values() for shard_digest in note.contents
        }
        retained_shards.difference_update(self.shards)

        def is_derived_from_retained(key: str) -> bool:
            shard_digest = inventory.shard_digests.get(key)
            return intact_keys >= inventory.upstream.get(key, set()) and (
                shard_digest is None or shard_digest in retained_shards
            )

        damaged_keys = (
            (inventory.upstream.keys() | inventory.shard_digests.keys())
            - inventory.entries.keys()
            - self.keys
        )
        return intact_keys.union(filter(is_derived_from_retained, damaged_keys))

    @cached_property
    def shared_checkpoints(self) -> set[str]:
        """The user's checkpoints that were used with this data, and are retained for other data."""
        entries = self.inventory.entries
        return {
            key
            for key in self._dependency_keys - self.keys
            if key in entries and entries[key].is_users_checkpoint
        }

    def find_dependent_versions(self, keys: Collection[str]) -> list[str]:
        """Returns the labels of the other data versions that depend on any of `keys`."""
        inventory, labels = self.inventory, set()
        descendants = inventory.include_descendants(keys) - self.keys
        for note in self.other_notes:
            manifest_keys = [sweep.keys for sweep in self.other_sweeps if note.id in sweep.data]
            if not descendants.isdisjoint(inventory.include_descendants(note.splits).union(*manifest_keys)):
                labels.add(note.label)
        return sorted(labels)

    @cached_property
    def _split_keys(self) -> set[str]:
        return {key for note in self.notes for key in note.splits}

    @cached_property
    def _externally_referenced_keys(self) -> set[str]:
        split_keys = {key for note in self.other_notes for key in note.splits}
        return self.inventory.include_ancestors(
            split_keys.union(*(sweep.keys for sweep in self.other_sweeps))
        )

    @cached_property
    def _shard_derived_keys(self) -> set[str]:
        inventory = self.inventory
        splits = self._split_keys - self._externally_referenced_keys
        if not self.deletes_whole_datasets:
            splits = {key for key in splits if not self._has_known_shards(key)}
        # A list of ids is keyed by its data's first shard, but covers all the shards.
        shard_records = inventory.find_shard_records(
            {shard_digest for note in self.notes for shard_digest in note.contents}
        )
        id_lists = {
            key for key in shard_records if get_record_kind(key) == "names"
        } - self._externally_referenced_keys
        # If a model's record is missing, only its sweep's manifest links it to its training data.
        manifest_keys = {
            key for sweep in self.sweeps for key in sweep.keys
        } - self._externally_referenced_keys
        missing_models = {
            key
            for key in manifest_keys - inventory.entries.keys()
            if get_record_kind(key) in ("model", "projection")
        }
        return inventory.include_descendants(
            inventory.find_shard_records(self.shards) | splits | id_lists | missing_models
        )

    def _has_known_shards(self, split: str) -> bool:
        shards = self.inventory.upstream.get(split)
        return shards is not None and all(shard in self.inventory.shard_digests for shard in shards)

    @cached_property
    def _dependency_keys(self) -> set[str]:
        """The keys that this data's sweeps and records depend on."""
        keys = self.inventory.include_descendants(self._split_keys).union(
            *(sweep.keys for sweep in self.sweeps)
        )
        return self.inventory.include_ancestors(keys)

    @cached_property
    def _unreferenced_initial_weights(self) -> set[str]:
        """The initial weights that no other data needs. They have no shard, but may be trained on one."""
        inventory = self.inventory
        other_splits = {key for note in self.other_notes for key in note.splits} - self._split_keys
        other_data_keys = inventory.include_descendants(other_splits) - self._shard_derived_keys
        required_keys = self._externally_referenced_keys | inventory.include_ancestors(other_data_keys)
        initial_weight_keys = {
            key for key in inventory.entries.keys() | self._dependency_keys if get_record_kind(key) == "start"
        } - required_keys
        if self.deletes_whole_datasets:
            return initial_weight_keys
        # Published and random weights never saw the data, and the features of other shards need them.
        entries = inventory.entries
        return {key for key in initial_weight_keys if key not in entries or entries[key].is_users_checkpoint}
