"""The MLflow servers and databases that a store's sweeps have written to. This imports no MLflow."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestration.store.records import Store, hash_json, to_canonical_json
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.location import ARTIFACTS_DIRECTORY, TrackingBackend, get_cache_directory_name

_DESTINATIONS_DIRECTORY = "tracking"


@dataclass(frozen=True)
class TrackingDestination:
    """One backend in which one sweep was tracked."""

    sweep: str
    uri: str
    """It contains no credentials."""
    embedded: bool
    data: Sequence[str]
    """The ids of the versions of data that the sweep had then."""
    connected: bool = True
    """False if the sweep tried this backend, and there is no evidence that it ever connected."""

    @classmethod
    def from_sweep(cls, sweep: SweepDirectory, tracking: TrackingBackend) -> "TrackingDestination":
        """Returns the destination of `sweep`, which is currently being logged to `tracking`."""
        return cls(
            sweep.name, tracking.canonical_uri, tracking.embedded is not None, _read_version_ids(sweep)
        )

    @property
    def blob_name(self) -> str:
        """The name of the blob that stores it."""
        return f"{_DESTINATIONS_DIRECTORY}/{hash_json([self.sweep, self.uri, self.data])[:32]}.json"


def save_destination(store: Store, destination: TrackingDestination) -> None:
    """Saves `destination` outside the sweep's directory, because its runs outlast that directory."""
    if store.blobs.read(destination.blob_name) is None:  # `create` would need free space even if it exists
        store.blobs.create(destination.blob_name, to_canonical_json(asdict(destination)))


def save_latest_destination(sweep: SweepDirectory) -> None:
    """Saves the destination in the results of `sweep`, before those are replaced or deleted."""
    latest = _read_latest_destination(sweep)
    if latest and latest.connected:
        save_destination(sweep.store, latest)


def list_destinations(store: Store, sweeps: list[SweepDirectory]) -> list[TrackingDestination]:
    """Returns every destination saved in `store`, and those in the results of `sweeps`."""
    by_blob_name = {latest.blob_name: latest for latest in map(_read_latest_destination, sweeps) if latest}
    for name, _ in store.blobs.list_sizes(_DESTINATIONS_DIRECTORY):
        if not re.fullmatch(rf"{_DESTINATIONS_DIRECTORY}/[0-9a-f]{{32}}\.json", name):
            continue
        try:
            by_blob_name[name] = TrackingDestination(**json.loads(store.blobs.read(name) or b""))
        except (ValueError, TypeError) as error:
            raise OSError(f"{store.blobs.get_location(name)} is damaged; delete it to go on") from error
    return list(by_blob_name.values())


def describe_model_copies(store: Store, sweep_name: str) -> list[str]:
    """Describes each location where MLflow holds copies of the models of `sweep_name`."""
    descriptions = []
    for destination in list_destinations(store, [SweepDirectory(store, sweep_name)]):
        if destination.sweep != sweep_name or not destination.connected:
            continue
        if TrackingBackend(destination.uri, None).is_server:
            location = f"the MLflow server at {destination.uri}"
        else:
            location = f"MLflow's artifact folder {store.blobs.get_location(ARTIFACTS_DIRECTORY)}"
        descriptions.append(f"{location}, which holds the models that the sweep {sweep_name!r} recommended")
    return list(dict.fromkeys(descriptions))


def _read_latest_destination(sweep: SweepDirectory) -> TrackingDestination | None:
    """Returns the destination that a sweep's results name, if it has results."""
    results = sweep.read("results.json")
    if not results:
        return None
    state = results["tracking"]
    # The store may have been moved or copied since, so its location is taken from the results too.
    location = results["report"].removesuffix(f"/{sweep.get_blob_name('report.html')}")
    database = TrackingBackend(state["uri"], None).sqlite_file
    embedded = database is not None and (
        database.parent == Path(location, "mlflow")
        or database.parent.name == get_cache_directory_name(location)
    )
    connected = embedded or state["synced"] or "url" in state
    address = TrackingBackend(state["uri"], None).canonical_uri
    return TrackingDestination(sweep.name, address, embedded, _read_version_ids(sweep), connected)


def _read_version_ids(sweep: SweepDirectory) -> list[str]:
    return (sweep.read("manifest.json") or {}).get("data", [])
