"""Reads Parquet and Arrow files, a few rows at a time."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

from mtf_bert.messages import UserError
from mtf_bert.storage.decoding import PARQUET, BinaryFile, reporting_damage
from mtf_bert.text.rows import MAX_CHARACTERS, RowStream, require_distinct
from mtf_bert.text.typed_cells import class_names, typed_rows

MAX_ROWS = 50_000_000
_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


def _naming_damage(path: str) -> contextlib.AbstractContextManager[None]:
    import pyarrow

    return reporting_damage(path, pyarrow.ArrowException, OSError, ValueError, OverflowError)


def label_names_of(schema: Any) -> dict[str, list[str]]:
    """Returns the names of classes, which Hugging Face's `datasets` keeps in the schema."""
    try:
        return class_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}


def records_of(batch: Any) -> Iterator[dict[str, Any]]:
    import pyarrow

    # Python's own times lack nanoseconds, and pyarrow refuses to drop them.
    columns = [x.cast("string") if pyarrow.types.is_temporal(x.type) else x for x in batch.columns]
    names = batch.schema.names
    for start in range(0, batch.num_rows, _BATCH_ROWS):
        for cells in zip(*(each.slice(start, _BATCH_ROWS).to_pylist() for each in columns), strict=True):
            yield dict(zip(names, cells, strict=True))


class ArrowFile:
    def __init__(self, binary: BinaryFile, content: IO[bytes]) -> None:
        try:
            from pyarrow import ipc, parquet
        except ImportError as error:  # pyarrow does not declare which NumPy it needs, and TensorFlow 2.15 holds it at 1
            raise UserError(
                f"{binary.path} needs pyarrow, which does not load ({error}). With NumPy 1: pip install 'pyarrow<26'"
            ) from None

        self.path, self._content, self.is_parquet = binary.path, content, binary.table_format == PARQUET
        self._size, self._rows_read = content.seek(0, 2), 0
        content.seek(0)
        with _naming_damage(self.path):
            if self.is_parquet:  # by default, it would read a row group whole, and that may be the whole file
                self._reader = parquet.ParquetFile(
                    content, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                )
            else:
                self._reader = (ipc.open_file if binary.start.startswith(b"ARROW") else ipc.open_stream)(content)
            self._schema = self._reader.schema_arrow if self.is_parquet else self._reader.schema
            self.columns: list[str] = self._schema.names
        require_distinct(self.columns, self.path)

    @property
    def share_read(self) -> float:
        if self.is_parquet:
            return self._rows_read / max(self._reader.metadata.num_rows, 1)
        return self._content.tell() / self._size

    def _batches(self, columns: Sequence[str] | None) -> Iterator[Any]:
        reader = self._reader
        if self.is_parquet:
            for group in range(reader.num_row_groups):  # one at a time, since a reader keeps what it has passed
                yield from reader.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
            return
        if hasattr(reader, "get_batch"):  # the file format; a stream is iterable already
            reader = map(reader.get_batch, range(reader.num_record_batches))
        for batch in reader:
            batch.validate(full=True)  # nothing has checked its offsets
            yield batch.select(columns) if columns else batch

    def _check_size(self, rows: int, size: int) -> None:
        if rows > MAX_ROWS or size > MAX_CHARACTERS:
            raise UserError(
                f"{self.path} is over the limit of {MAX_ROWS:,} rows and {MAX_CHARACTERS:,} bytes, unpacked, for a "
                "table. Keep fewer rows or columns."
            )

    def _records(self, columns: Sequence[str] | None, is_held: bool) -> Iterator[dict[str, Any]]:
        size = 0
        with _naming_damage(self.path):
            if is_held and self.is_parquet:
                stated = self._reader.metadata
                groups = map(stated.row_group, range(stated.num_row_groups))
                self._check_size(stated.num_rows, sum(each.total_byte_size for each in groups))
            for batch in self._batches(columns):
                self._rows_read, size = self._rows_read + batch.num_rows, size + batch.nbytes
                if is_held:
                    self._check_size(self._rows_read, size)
                yield from records_of(batch)

    def stream(self, columns: Sequence[str] | None = None, *, is_held: bool = False) -> RowStream:
        """Returns all the columns, or only these. The limits on size apply if the table `is_held` whole."""
        names = label_names_of(self._schema)
        rows = typed_rows(self._records(columns, is_held), names, self.path)
        return RowStream(self.path, columns or self.columns, rows, "row", names)
