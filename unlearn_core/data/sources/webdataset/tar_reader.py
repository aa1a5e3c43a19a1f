"""Reads a tar shard, in which the files of one sample share their name up to its first dot."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from unlearn_core.data.io.containers import KEY, ScanBuilder
from unlearn_core.data.io.filesystem import FileSystem, is_hidden
from unlearn_core.data.sources.tabular.labels import has_hidden_labels
from unlearn_core.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "avif", "img")
_DECOMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}
"""The standard module for each signature. WebDataset too goes by content, and not by a file's name."""
_METADATA_MEMBER = re.compile(r"__[^/]*__($|/)")
"""WebDataset skips these members, such as those in `__meta__/`."""
_LABEL_PROBE_COUNT = 16
_MAX_SPAN_BYTES, _MAX_GAP_BYTES = 2**25, 2**20
"""The limits on the length of one read, and on a gap between images that it includes."""


@dataclass
class _TarSample:
    images: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    """By extension."""
    values: dict[str, str | None] = field(default_factory=dict)
    """Its other files by extension, and the fields of its JSON. Only the requested ones have their text."""


@dataclass(frozen=True)
class TarImages:
    """The `Container` for a tar file. An image's offset is that of its content, in bytes."""

    image: str | None
    """The extension of the images, or None for whichever one a sample has."""
    candidate_fields: tuple[str, ...]
    """The extensions and JSON fields, in lower case, that could play a role."""
    version: int = 1

    @property
    def stored_name(self) -> str:
        return f"TarImages(image={self.image!r}, wanted={self.candidate_fields!r}, version={self.version})"

    def scan(self, tree: FileSystem, name: str, skim: bool) -> "pa.Table":
        import pyarrow as pa

        builder, keys, samples = ScanBuilder(tree, name, skim), [], []
        with _open_archive(tree, name, whole=not skim) as (file, is_seekable):
            entries = [
                (key, sample, self._get_image(sample, key, name))
                for key, sample in self._read_samples(file, name).items()
            ]
            image_entries = [(key, sample, image) for key, sample, image in entries if image]
            for key, sample, image in sorted(image_entries, key=lambda entry: entry[2].offset_data):
                content = (
                    _read_range(file, image.offset_data, image.size)
                    if builder.needs_content or not skim
                    else None
                )
                builder.add_image(image.offset_data, image.size, content)
                keys.append(key)
                samples.append(sample.values)
        names = list(dict.fromkeys(column for values in samples for column in values))
        columns = {
            field_name: pa.array([values.get(field_name) for values in samples], pa.string())
            for field_name in self.candidate_fields
        }
        return builder.build_table(
            {KEY: pa.array(keys, pa.string()), **columns}, names=names, is_seekable=is_seekable
        )

    def extract(
        self, tree: FileSystem, name: str, offsets: np.ndarray, lengths: np.ndarray, is_seekable: bool
    ) -> Iterator[bytes]:
        ends, first = offsets + lengths, 0
        with _open_archive(tree, name, whole=not is_seekable, is_plain=is_seekable) as (file, _):
            for last in range(len(offsets)):
                is_last = last + 1 == len(offsets) or offsets[last + 1] - ends[last] > _MAX_GAP_BYTES
                if is_last or ends[last] - offsets[first] >= _MAX_SPAN_BYTES:
                    span = _read_range(file, int(offsets[first]), int(ends[last] - offsets[first]))
                    for row in range(first, last + 1):
                        yield span[offsets[row] - offsets[first] : ends[row] - offsets[first]]
                    first = last + 1

    def has_labels(self, tree: FileSystem, label_fields: Sequence[str], name: str) -> bool:
        """Whether one of the first samples of the shard `name` has a label in `label_fields`."""

        def is_labelled(sample: _TarSample) -> bool:
            label = next(filter(None, map(sample.values.get, label_fields)), None)
            return not has_hidden_labels(np.array([label], object))

        def is_decided(samples: dict[str, _TarSample]) -> bool:
            return len(samples) > _LABEL_PROBE_COUNT or any(map(is_labelled, samples.values()))

        with _open_archive(tree, name, whole=False) as (file, _):
            return any(map(is_labelled, self._read_samples(file, name, is_decided).values()))

    def _read_samples(
        self, file: IO[bytes], name: str, should_stop: Callable[[dict[str, _TarSample]], bool] | None = None
    ) -> dict[str, _TarSample]:
        samples, members, end = dict[str, _TarSample](), dict[str, tarfile.TarInfo](), 0
        for member in tarfile.TarFile(fileobj=file):
            end = member.offset_data + -(-member.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            path = member.name.removeprefix("./")
            if member.isdir() or is_hidden(path) or _METADATA_MEMBER.match(path):
                continue
            if path in members:
                raise InputError(f"{name} holds {path} twice", code="repeated_member")
            # tar stores a second name for a file as a link to the first.
            member = members.get(member.linkname.removeprefix("./"), member) if member.islnk() else member
            if not member.isreg() or member.issparse():
                raise InputError(
                    f"{path} in {name} is a link or a special file; pack the file itself", code="special_file"
                )
            members[path] = member
            directory, slash, base_name = path.rpartition("/")
            stem, _, extension = base_name.partition(".")
            self._add_member(
                samples.setdefault(directory + slash + stem, _TarSample()),
                extension.lower(),
                file,
                member,
                name,
            )
            if should_stop and should_stop(samples):
                return samples
        # tarfile takes a damaged or missing header for the end of the archive.
        file.seek(end)
        if len(trailer := file.read(2**16)) < tarfile.BLOCKSIZE or any(trailer):
            raise tarfile.ReadError(f"it does not end after byte {end:,}, where its last whole file does")
        return samples

    def _add_member(
        self, sample: _TarSample, extension: str, file: IO[bytes], member: tarfile.TarInfo, name: str
    ) -> None:
        is_image = extension == self.image if self.image else extension.rpartition(".")[2] in IMAGE_EXTENSIONS
        if is_image:
            sample.images[extension] = member
        elif extension == "json" or extension in self.candidate_fields:
            try:
                text = _read_range(file, member.offset_data, member.size).decode("utf-8-sig")
                fields = json.loads(text) if extension == "json" else {extension: text}
            except ValueError as error:
                kind = "JSON" if extension == "json" else "text"
                raise InputError(
                    f"{member.name} in {name} is not {kind} in UTF-8: {error}", code="invalid_member"
                ) from error
            for column, value in fields.items() if isinstance(fields, dict) else ():
                field_text = (
                    _to_text(value, f"{column} of {member.name} in {name}")
                    if column.lower() in self.candidate_fields
                    else None
                )
                if sample.values.setdefault(column.lower(), field_text) != field_text:
                    raise InputError(
                        f"{member.name} in {name} gives its sample a second, different {column}",
                        code="conflicting_members",
                    )
        else:
            sample.values.setdefault(extension, None)

    def _get_image(self, sample: _TarSample, key: str, name: str) -> tarfile.TarInfo | None:
        """Returns the image of `sample`, or None for a file that is not a sample, such as a README."""
        if len(sample.images) > 1:
            raise InputError(
                f"{key} in {name} has the images {' and '.join(sample.images)}. A sample's name ends at its "
                "first dot; if these are one sample's, name the extension to read in columns.image",
                code="ambiguous_image",
            )
        if not sample.images and any(sample.values.values()):
            raise InputError(
                f"{key} in {name} has no {self.image or 'image'}; its files are {', '.join(sample.values)}",
                code="missing_member",
            )
        return next(iter(sample.images.values()), None)


def _to_text(value: Any, description: str) -> str | None:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, list | dict):
        raise InputError(f"{description} must be one value, not {value!r:.60}", code="invalid_column_type")
    return None if value is None else str(value).strip() or None


def _read_range(file: IO[bytes], start: int, length: int) -> bytes:
    file.seek(start)
    if len(content := file.read(length)) < length:
        raise EOFError("it ends inside a file")
    return content


def is_tar_file(tree: FileSystem, name: str) -> bool:
    """Whether the file `name` starts with a tar header, after any decompression."""
    with suppress(InputError), _open_archive(tree, name, whole=False) as (file, _):
        return _has_tar_magic(file.read(tarfile.BLOCKSIZE))
    return False


def _has_tar_magic(block: bytes) -> bool:
    return block[257:262] == b"ustar"


@contextmanager
def _open_archive(
    filesystem: FileSystem, name: str, whole: bool, is_plain: bool = False
) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields the decompressed archive, and whether it was uncompressed. `is_plain` skips that check."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(filesystem.open(name, whole))
        module_name = None
        if not is_plain:
            file = io.BufferedReader(file, 2**13)  # one read covers the bytes between two images
            if not _has_tar_magic(block := file.peek(tarfile.BLOCKSIZE)):
                module_name = next(
                    (module for magic, module in _DECOMPRESSORS.items() if block.startswith(magic)), None
                )
        try:
            if module_name:
                file = stack.enter_context(import_module(module_name).open(io.BufferedReader(file, 2**20)))
            yield file, not module_name
        except Exception as error:
            # Each decompressor has its own exception class, and bz2 raises a bare OSError.
            is_corrupt = isinstance(error, tarfile.TarError | EOFError) or (
                module_name and not isinstance(error, InputError | MemoryError)
            )
            if not is_corrupt:
                raise
            raise InputError(
                f"cannot read {name}, so it may be damaged or cut short: {error}", code="damaged_file"
            ) from error
