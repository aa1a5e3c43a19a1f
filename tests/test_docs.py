"""The manual's links and commands."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from orchestration.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, file, anchor in links:
        assert (target := page.parent / file if file else page).exists(), (page.name, file)
        assert not anchor or anchor in list_anchors(target), (page.name, file, anchor)


def iter_documented_commands():
    for page in PAGES:
        for block in re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL):
            yield from re.findall(r"^\s*unlearn (.*)", block.replace("\\\n", " "), re.MULTILINE)


@pytest.mark.parametrize("command", sorted(set(iter_documented_commands())))
def test_documented_command_options_exist(command):
    result = CliRunner().invoke(app, [*shlex.split(command, comments=True), "--help"])
    assert result.exit_code == 0, result.output
