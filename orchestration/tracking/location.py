"""Resolves the MLflow server or database in which a store's runs are tracked."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from orchestration.store.backends.node_cache import get_cache_root
from orchestration.store.records import Store, hash_json
from orchestration.store.redaction import strip_credentials
from orchestration.tracking.mlflow_private import check_server_health
from unlearn_core.errors import InputError

ARTIFACTS_DIRECTORY = "mlflow/artifacts"
"""The store's directory for run artifacts, unless a server stores them."""
_HEALTH_CHECK_TIMEOUT_SECONDS = 10


def to_sqlite_uri(database: Path) -> str:
    """Returns the tracking URI of a SQLite file."""
    return f"sqlite:///{quote(str(database))}"


def get_artifacts_uri(store: Store) -> str:
    """Returns the URI of the store's `ARTIFACTS_DIRECTORY` directory."""
    location = store.blobs.get_location(ARTIFACTS_DIRECTORY)
    return location if "://" in location else Path(location).as_uri()


def get_cache_directory_name(store_location: str) -> str:
    """Returns the name of the node cache's directory for the embedded database of `store_location`."""
    return hash_json(store_location)[:16]


@dataclass(frozen=True)
class TrackingBackend:
    """The MLflow server or database that a command uses."""

    uri: str
    embedded: Path | None
    """The directory of the SQLite database, if no URI was specified."""

    @classmethod
    def resolve(
        cls, tracking_uri: str | None, store: Store, on_cluster: bool | None = None
    ) -> "TrackingBackend":
        """Returns the tracking that was asked for, or else the store's embedded database.

        SQLite is unsafe on S3 and shared disks, so for such a store the database is kept on this machine.

        Args:
            tracking_uri: The URI that the user gave. By default it is `MLFLOW_TRACKING_URI`.
            store: The sweep's store.
            on_cluster: Whether the sweep runs on a cluster. With None, whichever database exists is chosen.
        """
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            directory, cache_directory = cls.get_embedded_directories(store)
            if on_cluster is None:
                on_cluster = cache_directory.exists() and not (directory / "mlflow.db").exists()
            directory = cache_directory if on_cluster or store.location.startswith("s3://") else directory
            return cls.from_directory(directory)
        if not re.match(r"(https?|sqlite|postgresql|mysql|mssql)(\+\w+)?://|databricks", uri):
            display_uri = strip_credentials(uri)
            raise InputError(
                f"cannot track at {display_uri!r}: give an MLflow server (http://...) or a database (sqlite:///...)",
                code="invalid_address",
            )
        return cls(uri, None)

    @classmethod
    def from_directory(cls, directory: Path) -> "TrackingBackend":
        """Returns the backend whose embedded database is in `directory`."""
        return cls(to_sqlite_uri(directory / "mlflow.db"), directory)

    @staticmethod
    def get_embedded_directories(store: Store) -> tuple[Path, Path]:
        """Returns the possible directories of the embedded database: in `store`, and in the node's cache."""
        return Path(store.location, "mlflow"), get_cache_root() / "mlflow" / get_cache_directory_name(
            store.location
        )

    @property
    def sqlite_file(self) -> Path | None:
        """The database's file, if it is SQLite."""
        match = re.match(r"sqlite(?:\+\w+)?:///([^?]+)", self.uri)
        return Path(unquote(match[1])) if match else None

    @property
    def is_server(self) -> bool:
        """Whether it is reached over HTTP, and not as a database."""
        return self.uri.startswith(("http", "databricks"))

    @property
    def display_uri(self) -> str:
        """The URI without any login, for messages and results."""
        return strip_credentials(self.uri)

    @property
    def canonical_uri(self) -> str:
        """The URI to store: it has no credentials, and does not depend on the working directory."""
        return (
            to_sqlite_uri(self.sqlite_file.absolute()) if self.sqlite_file else self.display_uri.rstrip("/")
        )


def check_tracking_connection(tracking: TrackingBackend) -> None:
    """Raises an error if the server's health check times out. Later calls use MLflow's longer timeout."""
    if tracking.uri.startswith("http"):
        check_server_health(
            tracking.uri, float(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", _HEALTH_CHECK_TIMEOUT_SECONDS))
        )
