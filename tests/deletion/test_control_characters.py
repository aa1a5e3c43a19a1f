"""No command prints a control character that came from a name, an id or a path."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from rich.text import Text
from ruamel.yaml import YAML

from orchestration.report.terminal.console import EscapingConsole
from tests.deletion.folders import publish_sweep

NAME = "a\x1b[2J\x07\x9b\u202e\r\nFORGED"


def assert_is_escaped(result):
    text = (result.out + result.err).replace("\r\n", "\n")
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|^FORGED", text, re.MULTILINE), text[:999]


def test_sweep_commands_escape_a_class_name_and_a_label(command, clusters):
    np.savez("data.npz", **{**clusters, "classes": np.array([NAME, *clusters["classes"][1:]])})
    sweep = {"name": "odd", "data": {"features": str(Path("data.npz").resolve())}, "model": {"head": "ridge"}}
    sweep |= {"forget": [{"name": NAME, "classes": [NAME]}], "methods": {NAME: {"use": "exact"}}}
    sweep |= {"budgets": {"quick": 1}, "audits": []}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    publish_sweep(sweep, "unlearn-store")
    reports = [("report", "odd", f"--format={name}") for name in ("latex", "markdown", "csv", "runs-csv")]
    for arguments in (("plan", "sweep.yaml"), ("report", "odd"), *reports, ("export", "odd", "--out=model")):
        result = command(*arguments)
        assert_is_escaped(result)
        assert "x1b" in result.out, arguments
    assert "\x1b[2J" not in command("report", "odd", "--format=html").out
    result = command("report", "odd", "--format=sweep")
    assert_is_escaped(result)
    assert list(YAML(typ="safe").load(result.out)["methods"]) == [NAME]
    assert_is_escaped(command("plan", "sweep.yaml", "forget.0.classes=[unknown]", code=2))
    assert_is_escaped(command("export", "odd", "--method=unknown", "--out=other", code=2))


@pytest.mark.parametrize("name", ["verify", "plan"])
def test_error_message_escapes_a_path(command, name):
    result = command(name, NAME, code=2)
    assert_is_escaped(result)
    assert r"\x1b[2J" in result.err


def test_console_preserves_styles_and_printable_text():
    console = EscapingConsole(file=io.StringIO(), force_terminal=True, color_system="standard")
    console.print(Text("猫 é\x1b[8m", "bold"))
    assert console.file.getvalue() == "\x1b[1m猫 é\\x1b[8m\x1b[0m\n"
