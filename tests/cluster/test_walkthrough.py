"""The last step of the researcher's walk-through, with only the address and the bucket filled in."""

import pytest

from tests.support.processes import run_unlearn_process
from tests.support.walkthroughs import parse_commands, read_code_blocks, write_page_files

pytestmark = pytest.mark.cluster


def test_researcher_walkthrough_on_cluster(cluster, bucket, tmp_path):
    write_page_files("researcher.md", tmp_path)
    substitutions = {"http://127.0.0.1:8265": cluster.url, "s3://BUCKET/store": bucket}
    for (_, *arguments), exit_code in parse_commands(read_code_blocks("researcher.md", "sh")[-1]):
        process = run_unlearn_process(
            *(substitutions.get(argument, argument) for argument in arguments), env=cluster.env, cwd=tmp_path
        )
        assert process.returncode == exit_code, process.stderr
    lines = (tmp_path / "table.tex").read_text().splitlines()
    assert any(line.startswith(("unsure ", r"\textbf{unsure} ")) for line in lines)
