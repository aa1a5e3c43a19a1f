"""Scans tar shards or Parquet parts and extracts their features in one pass, so that each is read once.

A feature record's key depends on the scans of all files. So the features wait beside the scans, where every
removal finds them, until `ExtractFeaturesStage` copies them into its records.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Annotated

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.data import compute_features
from orchestration.stages.keys import StoredName, exclude_from_key
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey
from orchestration.store.scans import get_features_name, write_scan, write_scanned_features
from unlearn_core.data.io.containers import Container, ContainerImages
from unlearn_core.data.io.encoded_images import StreamingImageArray
from unlearn_core.data.io.filesystem import FileSystem
from unlearn_core.data.io.process_pool import ProcessCall, count_processes
from unlearn_core.errors import InputError
from unlearn_core.models.architecture import Architecture

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class ScanContainersStage(Stage):
    """Stores the scan of each of some files, and the features of its images. Its own record is empty."""

    kind = "scan"
    version = 1

    architecture: Annotated[Architecture, StoredName("architecture")]
    weights: Annotated[RecordKey, StoredName("weights")]
    scan_names: Annotated[tuple[str, ...], StoredName("scans")]
    """The blob for the scan of each of `file_names`."""
    file_names: tuple[str, ...] = exclude_from_key()
    container: Container = exclude_from_key()
    filesystem: FileSystem = exclude_from_key()

    def run(self, workspace: Workspace) -> StageOutput:
        change_tokens = list(map(self.filesystem.get_change_token, self.file_names))
        # `pairwise` starts decoding each file before the backbone has finished the previous one.
        files = pairwise(chain(self._start_decoding(workspace), [None]))
        for name, scan_name, change_token, (file, _) in zip(
            self.file_names, self.scan_names, change_tokens, files, strict=True
        ):
            assert file
            (scan, images), output = file, None
            # `ExtractFeaturesStage` decodes again, and reports, whatever fails here.
            with suppress(InputError, FloatingPointError):
                output = (
                    compute_features(workspace, self.architecture, self.weights, images) if images else None
                )
            if self.filesystem.get_change_token(name) != change_token:
                continue
            if images and output:
                features_name = get_features_name(scan_name, self.architecture, self.weights)
                write_scanned_features(workspace.store, features_name, images.get_digests(), *output)
            write_scan(workspace.store, scan_name, scan)
        return StageOutput({})

    def _start_decoding(
        self, workspace: Workspace
    ) -> Iterator[tuple["pa.Table", StreamingImageArray | None]]:
        """Yields each file's scan, and its images unless they need an intensity range."""
        assert self.architecture.backbone and self.architecture.backbone.pixels
        pixels, is_on_gpu = self.architecture.backbone.pixels, workspace.device.type != "cpu"
        calls = (
            ProcessCall(partial(self.container.scan, self.filesystem, name, False))
            for name in self.file_names
        )
        pending_calls = deque(islice(calls, 1 + count_processes() // 4))
        for name in self.file_names:
            pending_calls.extend(islice(calls, 1))
            scan = pending_calls.popleft().wait_for_result()
            images = replace(
                ContainerImages.from_scans(self.container, self.filesystem, [name], [scan]), rehashes=False
            )
            can_decode = len(images) and not images.may_be_deep
            yield scan, StreamingImageArray(images, pixels, is_on_gpu) if can_decode else None
