//! Decodes the selected rows of one top-level field, in the types that the file has.

use std::sync::Arc;

use arrow_buffer::BooleanBuffer;
use arrow_schema::{DataType, FieldRef, Fields, TimeUnit};
use bytes::Bytes;
use offload_protocol::Chunk;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups, RowSelection};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels, parquet_to_arrow_schema};
use parquet::basic::Type;
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{SchemaDescriptor, TypePtr};

use crate::Result;
use crate::footer::{empty_metadata, parquet_codec, schema_of};
use crate::thin::{ThinPages, can_thin};

/// A leaf to decode: its chunk, and the type that its values will end up as, if they are used.
pub struct Leaf<'a> {
    pub chunk: Chunk,
    pub bytes: Bytes,
    pub target: Option<&'a DataType>,
}

/// A reader whose batches have `batch_rows` rows, but for the last, and one column.
pub fn open(
    field: TypePtr,
    leaves: &[Leaf],
    selection: &BooleanBuffer,
    batch_rows: usize,
) -> Result<ParquetRecordBatchReader> {
    let schema = schema_of(vec![field])?;
    let mask = ProjectionMask::leaves(&schema, leaves.iter().map(|leaf| leaf.chunk.leaf as usize));
    let levels = parquet_to_arrow_field_levels(&schema, mask, Some(&hints(&schema, leaves)?))?;
    let thinnable = |leaf: &Leaf| {
        leaf.chunk.plain_or_dictionary && can_thin(&schema.column(leaf.chunk.leaf as usize))
    };
    let selected = selection.count_set_bits();
    let thin = selected < selection.len() && leaves.iter().all(thinnable);
    let skips = match thin {
        true => None,
        false if selected == selection.len() => {
            Some(RowSelection::from_consecutive_ranges(std::iter::once(0..selected), selected))
        }
        false => Some(RowSelection::from_boolean_buffer(selection.clone())),
    };
    let pages = Pages { metadata: empty_metadata(schema), leaves, selection, thin };
    Ok(ParquetRecordBatchReader::try_new_with_row_groups(
        &levels,
        &pages,
        batch_rows.min(selected),
        skips,
    )?)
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
        let chunk = ColumnChunkMetaData::builder(column.clone())
            .set_compression_codec(parquet_codec(leaf.chunk.codec))
            .set_total_compressed_size(leaf.bytes.len() as i64)
            .build()?;
        let bytes = Arc::new(leaf.bytes.clone());
        let mut pages: Box<dyn PageReader> =
            Box::new(SerializedPageReader::new(bytes, &chunk, self.num_rows(), None)?);
        if self.thin {
            pages = Box::new(ThinPages::new(pages, &column, self.selection.clone()));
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
