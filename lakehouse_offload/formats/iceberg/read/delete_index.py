"""Which delete files apply to a data file, by the scan planning rules of the specification."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from uuid import UUID

from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.transforms import VoidTransform

from lakehouse_offload.formats.iceberg.read.manifests import referenced_data_file

_FILE_PATH_FIELD_ID = 2147483546


class DeleteIndex:
    """The live delete entries of one snapshot."""

    def __init__(
        self, entries: Iterable[ManifestEntry], specs: Mapping[int, PartitionSpec]
    ) -> None:
        unpartitioned = {
            spec_id
            for spec_id, spec in specs.items()
            if all(isinstance(field.transform, VoidTransform) for field in spec.fields)
        }
        self._global: list[ManifestEntry] = []
        self._by_partition: dict[Hashable, list[ManifestEntry]] = defaultdict(list)
        self._by_location: dict[str, list[ManifestEntry]] = defaultdict(list)
        for entry in entries:
            file = entry.data_file
            if is_equality(entry) and file.spec_id in unpartitioned:
                self._global.append(entry)
            elif not is_equality(entry) and (location := _only_location(file)):
                self._by_location[location].append(entry)
            else:
                self._by_partition[_partition_of(file)].append(entry)

    def applying_to(self, data: ManifestEntry) -> tuple[ManifestEntry, ...]:
        file, sequence_number = data.data_file, data.sequence_number or 0
        candidates = (
            *self._global,
            *self._by_partition.get(_partition_of(file), ()),
            *self._by_location.get(file.file_path, ()),
        )
        keys, positions = [], []
        for entry in candidates:
            newer_by = (entry.sequence_number or 0) - sequence_number
            if is_equality(entry):
                if newer_by > 0:
                    keys.append(entry)
            elif newer_by >= 0 and _may_name(entry.data_file, file.file_path):
                positions.append(entry)
        # A deletion vector includes all earlier position deletes of its file.
        vectors = [entry for entry in positions if entry.data_file.file_format == FileFormat.PUFFIN]
        return (*(vectors or positions), *keys)


def is_equality(entry: ManifestEntry) -> bool:
    return entry.data_file.content == DataFileContent.EQUALITY_DELETES


def _location_bounds(file: DataFile) -> tuple[bytes | None, bytes | None]:
    lower, upper = file.lower_bounds or {}, file.upper_bounds or {}
    return lower.get(_FILE_PATH_FIELD_ID), upper.get(_FILE_PATH_FIELD_ID)


def _only_location(file: DataFile) -> str | None:
    lower, upper = _location_bounds(file)
    return referenced_data_file(file) or (lower.decode() if lower and lower == upper else None)


def _may_name(file: DataFile, location: str) -> bool:
    if referenced_data_file(file):
        return True
    lower, upper = _location_bounds(file)
    return not (lower and upper) or lower <= location.encode() <= upper


def _partition_of(file: DataFile) -> Hashable:
    """Return a key under which NaN equals NaN, and a UUID its bytes."""
    values = (file.partition[position] for position in range(len(file.partition)))
    return file.spec_id, *(
        v.hex() if isinstance(v, float) else v.bytes if isinstance(v, UUID) else v for v in values
    )
