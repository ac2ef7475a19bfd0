//! Bloom filters and page indexes. They lie at a file's end, so it is the client that reads them.

use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field};
use offload_protocol::Expression;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::basic::Type;
use parquet::bloom_filter::Sbbf;
use parquet::file::metadata::page_index::PageIndexBuilder;
use parquet::file::page_index::index_reader::{decode_column_index, decode_offset_index};

use crate::expression::Program;
use crate::footer::Footer;
use crate::{Input, Result};

/// A value as Parquet stores it, but for the width of an integer.
pub enum Key {
    Integer(i64),
    Bytes(Vec<u8>),
}

impl Footer {
    /// False if a chunk's Bloom filter proves that it has none of `keys`.
    pub fn may_contain(
        &self,
        row_group: usize,
        leaf: usize,
        keys: &[Key],
        input: &mut dyn Input,
    ) -> Result<bool> {
        let chunk = self.metadata.row_group(row_group).column(leaf);
        let (unchanged, _) = self.survives_rebase(leaf, chunk.statistics());
        let (Some(offset), Some(length), true) =
            (chunk.bloom_filter_offset(), chunk.bloom_filter_length(), unchanged)
        else {
            return Ok(true);
        };
        let (offset, length) = (u64::try_from(offset)?, u64::try_from(length)?);
        let filter = Sbbf::from_bytes(&input.read(offset..offset + length)?)?;
        Ok(keys.iter().any(|key| match (key, chunk.column_type()) {
            (Key::Integer(value), Type::INT32) => filter.check(&(*value as i32)),
            (Key::Integer(value), Type::INT64) => filter.check(value),
            (Key::Bytes(value), Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY) => {
                filter.check(&value[..])
            }
            _ => true,
        }))
    }

    /// The rows of the pages whose least value, as column 0, and greatest, as column 1, pass `test`.
    pub fn pages_where(
        &self,
        row_group: usize,
        leaf: usize,
        kind: &DataType,
        test: &Expression,
        input: &mut dyn Input,
    ) -> Result<Vec<Range<u32>>> {
        let group = self.metadata.row_group(row_group);
        let chunk = group.column(leaf);
        let ordered =
            chunk.statistics().is_some_and(|statistics| self.is_ordered(leaf, statistics));
        let (unchanged, _) = self.survives_rebase(leaf, chunk.statistics());
        let (Some(bounds), Some(offsets), true) =
            (chunk.column_index_range(), chunk.offset_index_range(), ordered && unchanged)
        else {
            return Ok(Vec::new());
        };
        let offsets = decode_offset_index(&input.read(offsets)?)?;
        let starts = offsets.page_locations().iter().map(|page| page.first_row_index);
        let edges = starts
            .chain([group.num_rows()])
            .map(u32::try_from)
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let mut index = PageIndexBuilder::new(1, leaf + 1);
        index.allocate_column_indexes(1, leaf + 1);
        index.allocate_offset_indexes(1, leaf + 1);
        index.try_put_column_index(
            decode_column_index(&input.read(bounds)?, chunk.column_type())?,
            0,
            leaf,
        )?;
        index.try_put_offset_index(offsets, 0, leaf)?;
        let (index, field) = (index.build(), Field::new("leaf", kind.clone(), true));
        let converter = StatisticsConverter::from_column_index(leaf, &field, self.schema())?;
        let ends: [ArrayRef; 2] =
            [converter.data_page_mins(&index, &[0])?, converter.data_page_maxes(&index, &[0])?];
        let column_at = |column: u32| ends[column as usize].clone();
        let passed = Program::compile([test])?.all_true(&column_at, edges.len() - 1)?;
        Ok(passed.set_slices().map(|(first, end)| edges[first]..edges[end]).collect())
    }
}
