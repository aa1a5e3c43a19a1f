import shutil
import uuid

import pytest

from orchestration.store.backends import s3
from orchestration.tracking import database
from orchestration.tracking.location import TrackingBackend


@pytest.fixture
def versioned_bucket(s3_server):
    """An empty prefix in a new bucket with versioning and object lock enabled."""
    name = f"versioned-{uuid.uuid4().hex[:8]}"
    s3.get_client().create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    return f"s3://{name}/my store"


@pytest.fixture(scope="session")
def blank_database(tmp_path_factory):
    """An embedded MLflow database, as the product makes it."""
    directory = tmp_path_factory.mktemp("blank") / "mlflow"
    database.create_database(TrackingBackend.from_directory(directory))
    return directory / "mlflow.db"


@pytest.fixture
def quick_database(blank_database, monkeypatch):
    """New embedded databases are copies of a blank one, because MLflow takes seconds to make each."""
    create = database.create_database

    def copy_then_create(tracking):
        if tracking.embedded and not tracking.sqlite_file.exists():
            tracking.embedded.mkdir(parents=True, exist_ok=True)
            shutil.copy(blank_database, tracking.sqlite_file)
        create(tracking)

    monkeypatch.setattr(database, "create_database", copy_then_create)
