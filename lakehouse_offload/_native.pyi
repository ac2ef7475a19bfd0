"""The kernel and the aligned writer. Every call that takes long releases the GIL."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

FORMAT_VERSION: int
PROTOCOL_VERSION: int
MAX_REQUEST_BYTES: int
MAX_REPLY_BYTES: int

class NativeError(Exception): ...
class ChecksumError(NativeError): ...

class Exported:
    """Arrow data for `pyarrow.record_batch`, or its schema for `pyarrow.schema`."""

    def __arrow_c_schema__(self) -> object: ...
    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]: ...

class Footer:
    """A parsed Parquet footer. Leaves are numbered depth first through `schema()`."""

    def __init__(self, thrift: bytes, checksums: Sequence[int] | None = None) -> None:
        """Parse the bytes before the last eight of a file. `checksums`, one for each chunk,
        vouch for a verbatim copy of it, whose `object_size` is 0."""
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
    def checksums(self, row_group: int, stored: bytes) -> list[int]:
        """The checksum of each chunk, given the row group's bytes."""
    def int96_leaves(self) -> list[bool]:
        """Whether each leaf is an INT96, which `schema()` gives as nanoseconds."""
    def leaf_sizes(self) -> list[tuple[int, int]]:
        """Stored bytes and value count (nulls included) of each leaf, over all row groups."""
    def statistics(self, leaf: int) -> Exported:
        """A row for each row group: `lower` and `upper` in the leaf's type, `null_count`,
        `nan_count` and `attained`. Null where the file gives nothing that can be trusted."""

class Projection:
    """How the files of one schema give the columns of a scan; see scan.fbs."""

    def __init__(
        self,
        footer: Footer,
        columns: Sequence[tuple[int | None, Any, int]],
        schema: bytes,
        output_count: int,
    ) -> None:
        """Each column is its top-level field in the file, its `Origin`, and its depth."""
    def with_constants(self, constants: bytes) -> Projection: ...

class Filter:
    def __init__(
        self,
        kind: str,
        *,
        negated: bool = False,
        columns: Sequence[int] = (),
        values: bytes | None = None,
        terms: Sequence[Filter] = (),
    ) -> None: ...

class Positions:
    """A file's deleted rows."""

    def __init__(self, portable: bytes) -> None:
        """Parse a 64-bit Roaring bitmap."""
    def within(self, first_row: int, row_count: int) -> tuple[int, bytes]:
        """How many lie in a row group, and those in the form that `RowGroupScan` takes."""

class RowGroupScan:
    stored_bytes: int
    """Of the chunks that the output and the filter need."""
    output_stored_bytes: int
    output_decoded_bytes: int

    def __init__(
        self,
        footer: Footer,
        row_group: int,
        projection: Projection,
        conjuncts: Sequence[Filter],
        deleted: bytes,
    ) -> None: ...
    def encode(
        self,
        *,
        shift: int,
        first_row: int,
        limit: int | None,
        max_reply_bytes: int,
        compression: str,
    ) -> bytes:
        """The request for an object in which the file's offsets are moved by `shift`."""
    def run(
        self, read: Callable[[int, int], bytes], *, first_row: int, end_row: int, limit: int | None
    ) -> Iterator[Exported]:
        """Scan here, calling `read(offset, length)` for the chunks that turn out to be needed."""

class Reply:
    version: int
    status: str
    message: str
    next_row: int
    cpu_micros: int
    payload_offset: int

    def __init__(self, reply: bytes) -> None: ...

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
        """`template` is a whole Parquet file with the wanted schema and footer entries.
        `codec` is uncompressed,
        snappy, gzip, brotli, zstd or lz4. `max_rows` caps a row group."""
    def push(self, batch: Any) -> None:
        """Buffer a `pyarrow.RecordBatch` whose fields match the template's by position."""
    def next_row_group(self, flush: bool) -> bytes | None:
        """Return the file's next bytes: padding, then one row group. None if too few rows are
        buffered to fill the object, or with `flush`, if none are."""
    def finish_file(self) -> bytes:
        """Return the file's last bytes and start a new file. Buffered rows stay buffered."""
