"""The kernel and the aligned writer. Every call that takes long releases the GIL."""

from collections.abc import Sequence
from typing import Any

FORMAT_VERSION: int
PROTOCOL_VERSION: int

class NativeError(Exception): ...
class ChecksumError(NativeError): ...

class Exported:
    """Arrow data for `pyarrow.record_batch`, or its schema for `pyarrow.schema`."""

    def __arrow_c_schema__(self) -> object: ...
    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]: ...

class Footer:
    """A parsed Parquet footer. Leaves are numbered depth first through `schema()`."""

    def __init__(self, thrift: bytes) -> None:
        """Parse the bytes before the last eight of a file."""
    @property
    def object_size(self) -> int | None:
        """The grid that our writer aligned this file to; None for files from other writers."""
    @property
    def schema_key(self) -> bytes:
        """Equal for files whose `schema()` and `written_schema()` are equal."""
    @property
    def memory_bytes(self) -> int: ...
    def schema(self) -> Exported:
        """The Arrow schema that the Parquet types give, with `PARQUET:field_id` metadata."""
    def written_schema(self) -> Exported:
        """The same, refined by the Arrow schema that the file's writer stored, if any."""
    def row_groups(self) -> list[tuple[int, int, int]]:
        """Row count, first byte and end byte of each row group."""
    def leaf_sizes(self) -> list[tuple[int, int]]:
        """Stored bytes and value count (nulls included) of each leaf, over all row groups."""
    def statistics(self, leaf: int) -> Exported:
        """A row for each row group: `lower` and `upper` in the leaf's type, `null_count`,
        `nan_count` and `attained`. Null where the file gives nothing that can be trusted."""

class AlignedWriter:
    """Turns batches into the bytes of Parquet files in which no row group crosses an object."""

    def __init__(
        self,
        template: bytes,
        *,
        object_size: int,
        codec: str,
        level: int | None = None,
        bloom_leaves: Sequence[int] = (),
        max_rows: int | None = None,
    ) -> None:
        """`template` is a whole Parquet file with the wanted schema. `codec` is uncompressed,
        snappy, gzip, brotli, zstd or lz4. `max_rows` caps a row group."""
    def push(self, batch: Any) -> None:
        """Buffer a `pyarrow.RecordBatch` whose fields match the template's by position."""
    def next_row_group(self, flush: bool) -> bytes | None:
        """Return the file's next bytes: padding, then one row group. None if too few rows are
        buffered to fill the object, or with `flush`, if none are."""
    def finish_file(self) -> bytes:
        """Return the file's last bytes and start a new file. Buffered rows stay buffered."""
