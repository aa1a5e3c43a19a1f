import pytest

from tests.store.conftest import blank_database, quick_database  # noqa: F401
from tests.support.own_methods import write_user_methods
from tests.support.processes import write_sweep_file


@pytest.fixture
def file(sweep, tmp_path):
    """A sweep of a few jobs, beside the methods of `own_methods`."""
    write_user_methods(tmp_path)
    return write_sweep_file(
        tmp_path / "sweep.yaml", {**sweep, "methods": ["ga"], "search": "none", "retrain": False}
    )
