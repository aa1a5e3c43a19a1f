"""The SQLite database that MLflow uses when no other tracking URI is given."""

from filelock import FileLock

from orchestration.tracking.location import TrackingBackend
from orchestration.tracking.mlflow_private import create_tables
from unlearn_core.permissions import create_private_directory


def create_database(tracking: TrackingBackend) -> None:
    """Creates the embedded database, if `tracking` uses one and it does not exist yet.

    It is created under a temporary name, because a kill during MLflow's migrations would corrupt it.
    """
    directory = tracking.embedded
    if directory is None:
        return
    create_private_directory(directory)
    database, temporary_path = directory / "mlflow.db", directory / "draft.db"
    with FileLock(directory / "lock"):
        if not database.exists():
            for stale_path in directory.glob("draft.db*"):
                stale_path.unlink()
            create_tables(temporary_path)
            temporary_path.replace(database)
