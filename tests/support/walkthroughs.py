"""Reads the files and commands of a walk-through from its page."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def write_page_files(page, directory):
    """Writes to `directory` each block that `page` tells its reader to save."""
    text = (ROOT / "docs" / page).read_text()
    for name, content in re.findall(r"Save \w+ as `(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        (directory / name).write_text(content)


def parse_commands(block):
    """Returns the arguments and the documented exit code of each command in `block`."""
    lines = block.replace("\\\n", " ").splitlines()
    return [(shlex.split(line, comments=True), int("# exits with 1" in line)) for line in lines]
