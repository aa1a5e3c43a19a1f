import pytest

from tests.support.own_methods import write_user_methods
from tests.support.processes import write_sweep_file
from tests.support.ray_cluster import LocalRayCluster


@pytest.fixture(scope="module")
def cluster(s3_server):
    """A head with no CPUs, and two nodes with one each."""
    with LocalRayCluster() as ray_cluster:
        ray_cluster.start()
        for _ in range(2):
            ray_cluster.add_node()
        yield ray_cluster


@pytest.fixture
def file(sweep, features, tmp_path):
    """A sweep file with relative paths, in a separate project directory."""
    (project := tmp_path / "project").mkdir()
    (project / "features.npz").write_bytes(features.read_bytes())
    write_user_methods(project)
    return write_sweep_file(project / "sweep.yaml", {**sweep, "data": {"features": "features.npz"}})
