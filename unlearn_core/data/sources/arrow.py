"""Arrow files, as Hugging Face's `save_to_disk` writes them. They are read as Parquet parts are."""

from dataclasses import replace

from unlearn_core.data.io.containers import ContainerImages
from unlearn_core.data.sources import parquet
from unlearn_core.data.sources.base import DataLocation, DataSource, ReadOptions
from unlearn_core.data.sources.parquet.arrow_file import ARROW_SUFFIXES
from unlearn_core.data.sources.tabular.part_files import has_parts


def recognises(location: DataLocation) -> bool:
    return has_parts(location, ARROW_SUFFIXES) and not parquet.recognises(location)


def read(location: DataLocation, options: ReadOptions) -> DataSource:
    source = parquet.read(location, options, ARROW_SUFFIXES)
    # Any row of a mapped file is cheap to read, so rows are sorted by class unless that would span files.
    is_sequential = any(
        isinstance(part.reader, ContainerImages) and len(set(part.reader.file[part.rows].tolist())) > 1
        for part in (source.train, source.test)
        if part is not None
    )
    return replace(source, is_sequential=is_sequential)
