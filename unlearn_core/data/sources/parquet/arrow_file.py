"""An Arrow IPC file, with the part of the interface of pyarrow's `ParquetFile` that the table reader uses."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

ARROW_SUFFIXES = (".arrow", ".feather")
_FILE_MAGIC, _END_OF_STREAM = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"
_GROUP_ROWS = 256


class ArrowFile:
    """Maps `file`, which is in the stream or the file format, so that only the rows in use are read."""

    def __init__(self, file: BinaryIO) -> None:
        import pyarrow as pa

        content = (
            pa.memory_map(file.name).read_buffer() if hasattr(file, "name") else pa.py_buffer(file.read())
        )
        if content[: len(_FILE_MAGIC)].to_pybytes() == _FILE_MAGIC:
            reader = pa.ipc.open_file(content)
        elif content[-len(_END_OF_STREAM) :].to_pybytes() == _END_OF_STREAM:
            reader = pa.ipc.open_stream(content)
        else:  # pyarrow accepts a stream that is cut between two batches
            raise pa.ArrowInvalid("it has no end-of-stream marker")
        self._table = reader.read_all()
        self._table.validate(full=True)
        self.schema_arrow, row_count = self._table.schema, len(self._table)
        self.row_group_sizes = [
            min(_GROUP_ROWS, row_count - start) for start in range(0, row_count, _GROUP_ROWS)
        ]

    def read(self, columns: Sequence[str]) -> Any:
        """Returns a table of `columns`. As in Parquet, `image.path` is a struct with only that field."""
        import pyarrow as pa
        import pyarrow.compute as pc

        arrays = {}
        for column in columns:
            if column in self.schema_arrow.names:
                arrays[column] = self._table[column]
            else:
                name, _, field = column.rpartition(".")
                arrays[name] = pc.make_struct(pc.struct_field(self._table[name], field), field_names=[field])
        return pa.table(arrays)

    def iter_batches(
        self,
        batch_size: int,
        row_groups: Sequence[int] | None = None,
        columns: Sequence[str] = (),
        use_threads: bool = False,
    ) -> Iterator[Any]:
        table = self.read(columns)
        for group in range(len(self.row_group_sizes)) if row_groups is None else row_groups:
            yield from table.slice(group * _GROUP_ROWS, _GROUP_ROWS).to_batches(batch_size)
