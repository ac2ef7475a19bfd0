//! The fields of a row, read from an Arrow schema whose metadata gives their labels and defaults.

use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_schema::{DataType, FieldRef, TimeUnit};
use offload_kernel::{Error, Result};

const LABEL_KEY: &str = "label";
/// In hexadecimal, a FlexBuffer row that holds only this field.
const DEFAULT_KEY: &str = "default";

pub struct Layout {
    pub columns: Vec<Node>,
}

pub struct Node {
    pub field: FieldRef,
    /// The field's key in its row or struct.
    pub label: String,
    /// Stands in for rows that were written before the field existed.
    pub default: Option<Vec<u8>>,
    pub children: Vec<Node>,
}

impl Layout {
    pub fn decode(schema: &[u8]) -> Result<Self> {
        Ok(Self { columns: nodes(&try_schema_from_ipc_buffer(schema)?.fields)? })
    }

    pub fn column(&self, name: &str) -> Result<&Node> {
        let found = self.columns.iter().find(|node| node.field.name() == name);
        found.ok_or_else(|| Error::invalid(format!("unknown column {name:?}")))
    }
}

fn nodes(fields: &[FieldRef]) -> Result<Vec<Node>> {
    let node = |field: &FieldRef| {
        let metadata = field.metadata();
        Ok(Node {
            field: field.clone(),
            label: metadata.get(LABEL_KEY).cloned().unwrap_or_default(),
            default: metadata.get(DEFAULT_KEY).map(|text| from_hex(text)).transpose()?,
            children: nodes(children_of(field.data_type()))?,
        })
    };
    fields.iter().map(node).collect()
}

fn children_of(kind: &DataType) -> &[FieldRef] {
    match kind {
        DataType::Struct(fields) => fields,
        DataType::Map(entries, _) => children_of(entries.data_type()),
        DataType::List(field) => std::slice::from_ref(field),
        _ => &[],
    }
}

fn from_hex(text: &str) -> Result<Vec<u8>> {
    let byte = |pair| Ok(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
    text.as_bytes().chunks(2).map(byte).collect()
}

/// How many decimal digits of a second a unit has.
pub fn scale_of(unit: &TimeUnit) -> i8 {
    match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond => 6,
        TimeUnit::Nanosecond => 9,
    }
}
