"""A Delta table's protocol and metadata, and which changes to its files they allow us."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import deltalake

from lakehouse_offload.formats.delta.history import Action

# Moving rows between files upsets none of these.
_REWRITABLE_FEATURES = {
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "inCommitTimestamp",
    "invariants",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
# A rewrite would have to keep these up, but they do not change which files a version needs.
_EXPIRABLE_FEATURES = _REWRITABLE_FEATURES | {
    "allowColumnDefaults",
    "clustering",
    "identityColumns",
    "rowTracking",
    "typeWidening",
    "typeWidening-preview",
}
_COLUMN_RULES = {"delta.invariants", "delta.generationExpression"}


@dataclass(frozen=True)
class TableMetadata:
    """The `protocol` and `metaData` actions of one version."""

    protocol: Action
    action: Action

    @classmethod
    def of(cls, table: deltalake.DeltaTable) -> "TableMetadata":
        versions, metadata = table.protocol(), table.metadata()
        protocol: Action = {
            "minReaderVersion": versions.min_reader_version,
            "minWriterVersion": versions.min_writer_version,
        }
        if versions.min_reader_version >= 3:
            protocol["readerFeatures"] = sorted(versions.reader_features or ())
        if versions.min_writer_version >= 7:
            protocol["writerFeatures"] = sorted(versions.writer_features or ())
        action = {
            "id": str(metadata.id),
            "name": metadata.name,
            "description": metadata.description,
            "format": {"provider": "parquet", "options": getattr(metadata, "format_options", {})},
            # deltalake gives the keys of a field's metadata in another order each time.
            "schemaString": json.dumps(json.loads(table.schema().to_json()), sort_keys=True),
            "partitionColumns": metadata.partition_columns,
            "createdTime": metadata.created_time,
            "configuration": metadata.configuration,
        }
        return cls(protocol, action)

    @property
    def configuration(self) -> dict[str, str]:
        return dict(self.action["configuration"])

    def is_on(self, name: str) -> bool:
        return self.configuration.get(name, "").lower() == "true"

    def has_same_files_as(self, other: "TableMetadata") -> bool:
        """Tell whether a data file that was written for one is right for the other."""
        keys = ("schemaString", "partitionColumns")
        return all(self.action[key] == other.action[key] for key in keys)

    def extends(self, other: "TableMetadata") -> bool:
        """Tell whether this has the partitioning of the other, and all its columns as they are."""
        ours, theirs = (json.loads(m.action["schemaString"])["fields"] for m in (self, other))
        is_partitioned_alike = self.action["partitionColumns"] == other.action["partitionColumns"]
        return is_partitioned_alike and all(field in ours for field in theirs)

    def refusal(self) -> str | None:
        """Say why no file of the table can be written safely, if that is so."""
        version = self.protocol["minWriterVersion"]
        features = set(self.protocol.get("writerFeatures", ()))
        if version == 6:
            features.add("identityColumns")
        if unknown := sorted(features - _REWRITABLE_FEATURES):
            return f"a rewrite could not honour the Delta writer feature {', '.join(unknown)}"
        if version > 7:
            return f"it needs Delta writer version {version}"
        keys = ("type", "elementType", "keyType", "valueType")
        if any(node.get(key) == "variant" for node in self._schema_nodes() for key in keys):
            return "it has a variant column"
        return None

    def expiry_refusal(self) -> str | None:
        """Say why the table may need files that its log does not show, if that is so."""
        if unknown := sorted(set(self.protocol.get("writerFeatures", ())) - _EXPIRABLE_FEATURES):
            return f"its Delta writer feature {', '.join(unknown)} may need older files"
        version = self.protocol["minWriterVersion"]
        return f"it needs Delta writer version {version}" if version > 7 else None

    def rule(self, *, adds: bool, removes: bool, copies: bool) -> str | None:
        """Name a rule of the table that a change of rows made here would bypass.

        The change adds rows, removes rows, or copies the other rows of a file to a new one.
        """
        if adds and any(key.lower().startswith("delta.constraints.") for key in self.configuration):
            return "constraints"
        if adds and any(_COLUMN_RULES & set(n.get("metadata", ())) for n in self._schema_nodes()):
            return "invariants or generated columns"
        if removes and self.is_on("delta.appendOnly"):
            return "delta.appendOnly"
        # Readers work out the feed from whole files that come and go. Copies need `cdc` actions.
        if copies and self.is_on("delta.enableChangeDataFeed"):
            return "delta.enableChangeDataFeed"
        return None

    def _schema_nodes(self) -> Iterator[dict[str, Any]]:
        """Yield every field and every nested type."""
        nodes = [json.loads(self.action["schemaString"])]
        while nodes:
            yield (node := nodes.pop())
            inner = (node.get(key) for key in ("type", "elementType", "keyType", "valueType"))
            nodes += [*node.get("fields", ()), *(kind for kind in inner if isinstance(kind, dict))]
