//! Decodes the selected rows of one top-level field, in the types that the file has.
//!
//! Top-level numbers and strings in plain or dictionary pages are built here. All else is left to
//! arrow-rs, after thinning its pages to the selected rows where that is possible.

mod flat;
mod hybrid;
mod numbers;
mod picks;
mod strings;
#[cfg(test)]
mod tests;
mod thin;
mod unzstd;
mod values;

use std::sync::Arc;

use arrow_array::{Array, ArrayRef};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{DataType, FieldRef, Fields, TimeUnit};
use offload_protocol::{Chunk, Codec};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups, RowSelection};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels, parquet_to_arrow_schema};
use parquet::basic::Type;
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, TypePtr};

use self::flat::too_few_rows;
pub use self::hybrid::truncated;
use self::numbers::{NumberReader, gather_for};
use self::picks::{Picker, can_pick};
use self::strings::{StringReader, can_build};
use self::thin::ThinPages;
use self::unzstd::ZstdPages;
use crate::Result;
use crate::footer::{empty_metadata, parquet_codec, schema_of};
use crate::paged::ChunkBytes;

/// A leaf to decode: its chunk, and the type that its values will end up as, if they are used.
pub struct Leaf<'a> {
    pub chunk: Chunk,
    pub bytes: ChunkBytes,
    pub target: Option<&'a DataType>,
}

/// A top-level field of the file.
pub struct StoredField {
    field: TypePtr,
    /// Its leaf and the type that arrow-rs gives it, if it is not nested.
    flat: Option<(ColumnDescPtr, DataType)>,
}

impl StoredField {
    pub fn all_of(schema: &SchemaDescriptor) -> Result<Vec<Self>> {
        let fields = schema.root_schema().get_fields().iter();
        let mut all: Vec<_> =
            fields.map(|field| Self { field: field.clone(), flat: None }).collect();
        let kinds = parquet_to_arrow_schema(schema, None)?.fields;
        // A group with no leaves has no Arrow field.
        let matched = if kinds.len() == all.len() { schema.columns() } else { &[] };
        for (leaf, column) in matched.iter().enumerate() {
            let root = schema.get_column_root_idx(leaf);
            if all[root].field.is_primitive() && can_pick(column) {
                all[root].flat = Some((column.clone(), kinds[root].data_type().clone()));
            }
        }
        Ok(all)
    }
}

pub enum Decoder {
    Numbers(NumberReader),
    Strings(StringReader),
    Any(ParquetRecordBatchReader),
}

impl Decoder {
    /// With `takes_codes`, strings may come as dictionary arrays.
    pub fn open(
        stored: &StoredField,
        leaves: &[Leaf],
        selection: &BooleanBuffer,
        batch_rows: usize,
        takes_codes: bool,
    ) -> Result<Self> {
        if let ([leaf], Some((column, kind))) = (leaves, &stored.flat)
            && leaf.chunk.plain_or_dictionary
        {
            let pages = || leaf.pages(column, selection.len());
            let picker = || pages().map(|pages| Picker::new(pages, column, selection.clone()));
            if let Some(gather) = gather_for(column.physical_type(), kind) {
                return Ok(Self::Numbers(NumberReader::new(picker()?, kind.clone(), gather)));
            }
            if let Some(target) = leaf.target.filter(|target| can_build(target))
                && column.physical_type() == Type::BYTE_ARRAY
            {
                return Ok(Self::Strings(StringReader::new(
                    picker()?,
                    target.clone(),
                    takes_codes,
                )));
            }
        }
        let schema = schema_of(vec![stored.field.clone()])?;
        let column_of = |leaf: &Leaf| schema.column(leaf.chunk.leaf as usize);
        let pickable =
            leaves.iter().all(|leaf| leaf.chunk.plain_or_dictionary && can_pick(&column_of(leaf)));
        let mask =
            ProjectionMask::leaves(&schema, leaves.iter().map(|leaf| leaf.chunk.leaf as usize));
        let levels = parquet_to_arrow_field_levels(&schema, mask, Some(&hints(&schema, leaves)?))?;
        let selected = selection.count_set_bits();
        let thin = pickable && selected < selection.len();
        let runs = selection.set_slices().map(|(start, end)| start..end);
        let skips = (!thin).then(|| RowSelection::from_consecutive_ranges(runs, selection.len()));
        let pages = Pages { metadata: empty_metadata(schema), leaves, selection, thin };
        let reader = ParquetRecordBatchReader::try_new_with_row_groups(
            &levels,
            &pages,
            batch_rows.min(selected),
            skips,
        )?;
        Ok(Self::Any(reader))
    }

    /// The next values: `batch_rows` of them, or all that are left.
    pub fn read(&mut self, rows: usize) -> Result<ArrayRef> {
        match self {
            Self::Numbers(reader) => reader.read(rows),
            Self::Strings(reader) => reader.read(rows),
            Self::Any(reader) => {
                let array = reader.next().transpose()?.map(|batch| batch.column(0).clone());
                array.filter(|array| array.len() == rows).ok_or_else(too_few_rows)
            }
        }
    }
}

impl Leaf<'_> {
    fn pages(&self, column: &ColumnDescPtr, rows: usize) -> ParquetResult<Box<dyn PageReader>> {
        let is_zstd = self.chunk.codec == Codec::Zstd;
        let codec = if is_zstd { Codec::Uncompressed } else { self.chunk.codec };
        let chunk = ColumnChunkMetaData::builder(column.clone())
            .set_compression_codec(parquet_codec(codec))
            .set_total_compressed_size(self.chunk.length as i64)
            .build()?;
        let pages = SerializedPageReader::new(Arc::new(self.bytes.clone()), &chunk, rows, None)?;
        Ok(if is_zstd { Box::new(ZstdPages(pages)) } else { Box::new(pages) })
    }
}

/// The field's Arrow type, with leaves changed where arrow-rs can decode straight to the target.
fn hints(schema: &SchemaDescriptor, leaves: &[Leaf]) -> Result<Fields> {
    use DataType::*;
    let mut index = 0;
    let mut hint = |stored: &DataType| {
        let target =
            leaves.iter().find(|leaf| leaf.chunk.leaf == index).and_then(|leaf| leaf.target);
        let is_int96 = schema.column(index as usize).physical_type() == Type::INT96;
        index += 1;
        match (stored, target) {
            // As nanoseconds, INT96 silently wraps outside the years 1677 to 2262.
            (_, Some(Timestamp(TimeUnit::Nanosecond, _))) => stored.clone(),
            _ if is_int96 => Timestamp(TimeUnit::Microsecond, None),
            (Utf8, Some(layout @ (LargeUtf8 | Utf8View))) => layout.clone(),
            (Binary, Some(layout @ (LargeBinary | BinaryView))) => layout.clone(),
            _ => stored.clone(),
        }
    };
    let fields = parquet_to_arrow_schema(schema, None)?.fields;
    Ok(fields.iter().map(|field| map_leaves(field, &mut hint)).collect())
}

/// `field` with each primitive type replaced, in the order of Parquet's leaves.
pub fn map_leaves(field: &FieldRef, replace: &mut dyn FnMut(&DataType) -> DataType) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|child| map_leaves(child, replace)).collect())
        }
        DataType::List(element) => DataType::List(map_leaves(element, replace)),
        DataType::Map(entries, sorted) => DataType::Map(map_leaves(entries, replace), *sorted),
        leaf => replace(leaf),
    };
    Arc::new(field.as_ref().clone().with_data_type(kind))
}

/// Presents fetched chunks to arrow-rs as a row group.
struct Pages<'a> {
    metadata: ParquetMetaData,
    leaves: &'a [Leaf<'a>],
    selection: &'a BooleanBuffer,
    thin: bool,
}

impl RowGroups for Pages<'_> {
    fn num_rows(&self) -> usize {
        self.selection.len()
    }

    fn column_chunks(&self, index: usize) -> ParquetResult<Box<dyn PageIterator>> {
        let leaf = self.leaves.iter().find(|leaf| leaf.chunk.leaf as usize == index);
        let leaf = leaf.expect("the mask holds only these leaves");
        let column = self.metadata.file_metadata().schema_descr().column(index);
        let mut pages = leaf.pages(&column, self.num_rows())?;
        if self.thin {
            let picker = Picker::new(pages, &column, self.selection.clone());
            pages = Box::new(ThinPages::new(picker, &column));
        }
        Ok(Box::new(OneChunk(Some(pages))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.metadata
    }
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl Iterator for OneChunk {
    type Item = ParquetResult<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneChunk {}
