"""Builds the archive that `submit` uploads: both packages, the sweep, and the user's code and small files."""

import os
import shutil
from pathlib import Path
from zipfile import ZipFile

import orchestration
import unlearn_core
from orchestration.config.loader import SweepSource
from orchestration.config.paths import iter_hf_directories, iter_path_keys
from orchestration.config.variants import expand_variants
from orchestration.planning.data.locations import list_adjacent_images, resolve_path_or_uri
from orchestration.planning.models.source_directory import capture_model_directory_code
from orchestration.planning.plan import MethodFinder
from orchestration.stages.training_function import TrainingFunctionCode
from orchestration.stages.user_code import UserCode
from unlearn_core.data.io.brace_patterns import split_brace_pattern
from unlearn_core.data.io.filesystem import LocalFileSystem
from unlearn_core.errors import InputError
from unlearn_core.models.sources import get_user_module

MAX_UPLOAD_BYTES = 100 * 2**20


def _list_files(path: Path) -> list[Path]:
    """Returns `path` if it is a file, and otherwise the non-hidden files below it."""
    return [path / name for name in LocalFileSystem(str(path)).walk_files("")] if path.is_dir() else [path]


def stage_job_files(source: SweepSource, sweep_path: Path, staging_directory: Path) -> tuple[Path, Path]:
    """Copies a job's files into `staging_directory`.

    Returns the job's working directory in it, and the sweep file's path from there. A file that the sweep
    names by a relative path keeps its location relative to both. An absolute path is assumed to be on the
    cluster's own disk.
    """
    working_directory, sweep_path, finder = (
        Path.cwd(),
        source.root.base_directory / sweep_path.name,
        MethodFinder(),
    )
    upload_paths, modules = {sweep_path: sweep_path}, {}
    for variant in expand_variants(source):
        for keys in iter_path_keys(variant):
            node, _ = variant.root.find_deepest(keys)
            if not node.value.startswith(("s3://", "/", "~")):
                logical_path = Path(os.path.normpath(node.base_directory / node.value))
                if not (path := Path(resolve_path_or_uri(variant.root, keys))).exists():  # a brace pattern
                    directory, names = split_brace_pattern(str(logical_path))
                    upload_paths |= {Path(directory, name): Path(directory, name) for name in names}
                    continue
                upload_paths[logical_path] = path
                if keys == ("data", "table"):
                    images = list_adjacent_images(path, variant.sweep.data.columns)
                    upload_paths |= {
                        logical_path.parent / image.relative_to(path.parent): image for image in images
                    }
        for _, hf_directory in iter_hf_directories(variant):
            upload_paths[Path(os.path.normpath(hf_directory))] = hf_directory.resolve()
        if module := get_user_module(variant.sweep.model.backbone or ""):
            modules.update(UserCode.capture(module, source.root.base_directory).get_source_files())
        if variant.sweep.model.folder and (factory_code := capture_model_directory_code(variant)):
            modules.update(factory_code.get_source_files())
        for recipe in (variant.sweep.model.train, variant.sweep.retrain and variant.sweep.retrain.train):
            if recipe and recipe.use:
                function = TrainingFunctionCode.capture(recipe.use, source.root.base_directory)
                modules.update(function.user_code.get_source_files())
        for label in variant.sweep.methods:
            code, _ = finder.find_method(variant.root, label)
            modules.update(code.user_code.get_source_files() if code.user_code else {})
    total_bytes = 0
    for path in upload_paths.values():
        for file in _list_files(path):
            if (total_bytes := total_bytes + file.stat().st_size) > MAX_UPLOAD_BYTES:
                raise InputError(
                    f"{path} takes the upload past Ray's limit of 100 MiB; put it on S3 or a shared disk",
                    code="size_limit",
                )
    common_root = Path(
        os.path.commonpath([working_directory, *(logical_path.parent for logical_path in upload_paths)])
    )
    files_directory = staging_directory / "files"
    (files_directory / working_directory.relative_to(common_root)).mkdir(parents=True)
    for logical_path, path in upload_paths.items():
        for file in _list_files(path):
            target = files_directory / logical_path.relative_to(common_root) / file.relative_to(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    for name, text in modules.items():
        (target := files_directory / sweep_path.parent.relative_to(common_root) / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        target.write_text(text, encoding="utf-8")
    for package in (orchestration, unlearn_core):
        shutil.copytree(
            package.__path__[0],
            staging_directory / package.__name__,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    return Path("files", working_directory.relative_to(common_root)), Path(
        os.path.relpath(sweep_path, working_directory)
    )


def zip_directory(directory: Path, archive_path: Path) -> None:
    """Writes everything in `directory` to `archive_path`, which Ray uploads unchanged.

    Given the directory itself, Ray would silently omit whatever a `.gitignore` or `.rayignore` names, and
    any directory called `venv` or `__pycache__`.
    """
    with ZipFile(archive_path, "w", strict_timestamps=False) as archive:
        for path in sorted(directory.rglob("*")):
            archive.write(path, path.relative_to(directory))
