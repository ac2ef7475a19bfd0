//! The footer entry by which our writer vouches for a file: its grid and its chunks' checksums.
//!
//! The value is `version:object size:layout hash:checksums`, the last two in hexadecimal. The hash
//! ties the entry to these very chunks, because other writers copy footer entries into new files.

use std::fmt::Write;

use parquet::file::metadata::{KeyValue, ParquetMetaData, RowGroupMetaData};
use twox_hash::XxHash3_64;

use crate::footer::chunk_range;

pub const FORMAT_VERSION: u32 = 1;
const KEY: &str = "lakehouse-offload.layout";

pub fn checksum(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

pub struct Alignment {
    pub object_size: u64,
    /// One for each leaf of each row group, in file order.
    pub checksums: Vec<u64>,
}

impl Alignment {
    pub fn to_entry(&self, row_groups: &[RowGroupMetaData]) -> KeyValue {
        let layout = layout_hash(row_groups);
        let mut value = format!("{FORMAT_VERSION}:{}:{layout:016x}:", self.object_size);
        for checksum in &self.checksums {
            write!(value, "{checksum:016x}").expect("writing to a string cannot fail");
        }
        KeyValue::new(KEY.to_owned(), value)
    }

    /// `None` for other writers' files, and for versions that this release does not know.
    pub fn of_file(metadata: &ParquetMetaData) -> Option<Self> {
        let entries = metadata.file_metadata().key_value_metadata()?;
        let value = entries.iter().rfind(|entry| entry.key == KEY)?.value.as_ref()?;
        let [version, object_size, layout, checksums] = *value.split(':').collect::<Vec<_>>()
        else {
            return None;
        };
        let chunks: usize = metadata.row_groups().iter().map(|group| group.num_columns()).sum();
        let hex = |text: &str| u64::from_str_radix(text, 16).ok();
        if version.parse() != Ok(FORMAT_VERSION)
            || hex(layout)? != layout_hash(metadata.row_groups())
        {
            return None;
        }
        let checksums = (0..chunks).map(|at| hex(checksums.get(at * 16..at * 16 + 16)?));
        Some(Self {
            object_size: object_size.parse().ok()?,
            checksums: checksums.collect::<Option<_>>()?,
        })
    }
}

fn layout_hash(row_groups: &[RowGroupMetaData]) -> u64 {
    let ranges = row_groups.iter().flat_map(|group| group.columns()).map(chunk_range);
    let ends = ranges.flat_map(|range| [range.start, range.end]);
    checksum(&ends.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
}
