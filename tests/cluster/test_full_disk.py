import json
import shlex
import subprocess

import pytest

from tests.support.processes import COMMAND
from tests.support.sweeps import run_sweep_in_process, strip_timings

pytestmark = pytest.mark.cluster
PRIVATE_MOUNTS = ("unshare", "--mount", "--map-root-user")


def test_full_disk_fails_and_sweep_resumes_after_resize(file, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["env", *PRIVATE_MOUNTS, "mount", "-t", "tmpfs", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("this system does not let a test mount a small disk of its own")
    run = shlex.join(
        [*COMMAND, "run", str(file), "--store", "disk", "--tracking", f"sqlite:///{tmp_path}/m.db", "--json"]
    )
    script = f"""
        mount -t tmpfs -o size=180k none disk
        {run} >first.out 2>first.err; echo $? >first.code
        mount -o remount,size=50m disk
        {run}
    """
    process = subprocess.run(
        [*PRIVATE_MOUNTS, "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert (tmp_path / "first.code").read_text() == "1\n"
    assert "No space left on device" in (tmp_path / "first.err").read_text().splitlines()[-1]
    assert process.returncode == 0, process.stderr
    document = json.loads(process.stdout)
    assert document["work"]["reused"] > 0
    assert strip_timings(document["rows"]) == strip_timings(
        json.loads(json.dumps(run_sweep_in_process(file, tmp_path / "local").rows))
    )
