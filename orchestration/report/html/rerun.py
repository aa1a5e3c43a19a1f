"""The sweep file and the commands that run a stored sweep again."""

import io
import json
import os
import shlex

from ruamel.yaml import YAML

from orchestration.results.schema.manifest import Manifest
from unlearn_core.errors import escape_control_characters


def format_sweep_file(manifest: Manifest) -> str:
    """Returns the sweep of `manifest` as YAML, with its overrides applied."""
    yaml, buffer = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False  # the order of methods is that of the rows
    if "repeat" not in manifest:
        buffer.write("# Relative paths and modules are those of the folder that the sweep file was in.\n")
    sweep = manifest["repeat"]["sweep"] if "repeat" in manifest else manifest["sweep"]
    sweep_json = json.dumps(sweep, ensure_ascii=False)
    yaml.allow_unicode = (
        escape_control_characters(sweep_json) == sweep_json
    )  # else YAML escapes all but ASCII
    yaml.dump(sweep, buffer)
    return buffer.getvalue()


def format_rerun_commands(manifest: Manifest, store_location: str) -> str:
    """Returns two shell commands, which write the sweep file and rerun it in a new store."""
    write_command = shlex.join(
        ["unlearn", "report", manifest["name"], "--store", store_location, "--out", "repeat.yaml"]
    )
    run_command = "unlearn run repeat.yaml --store repeat-store"
    if "repeat" in manifest and (code_directories := manifest["repeat"]["code_folders"]):
        search_path = shlex.quote(os.pathsep.join(code_directories))
        run_command = f'PYTHONPATH={search_path}{os.pathsep}"$PYTHONPATH" {run_command}'
    return f"{write_command}\n{run_command}"
