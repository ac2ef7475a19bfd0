//! The client's view of a file: what a request needs to say so that no footer has to travel.

use std::ops::Range;
use std::sync::Arc;

use offload_protocol::{Chunk, Codec, Column, Expression, Origin, Request};
use parquet::basic::{CompressionCodec, Encoding};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader,
    ParquetMetaDataWriter,
};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};

use crate::alignment::Alignment;
use crate::{Error, Result};

pub struct Footer {
    pub metadata: ParquetMetaData,
    pub alignment: Option<Alignment>,
    /// For each leaf, whether Spark wrote it in its legacy calendar.
    pub legacy_leaves: Vec<bool>,
    /// The number of each top-level field's first leaf.
    first_leaves: Vec<usize>,
}

impl Footer {
    pub fn parse(thrift: &[u8]) -> Result<Self> {
        let metadata = ParquetMetaDataReader::decode_metadata(thrift)?;
        let schema = metadata.file_metadata().schema_descr();
        let mut first_leaves = vec![0; schema.root_schema().get_fields().len()];
        for leaf in (0..schema.num_columns()).rev() {
            first_leaves[schema.get_column_root_idx(leaf)] = leaf;
        }
        let alignment = Alignment::of_file(&metadata);
        let footer = Self { alignment, metadata, first_leaves, legacy_leaves: Vec::new() };
        Ok(Self { legacy_leaves: footer.marked_legacy(), ..footer })
    }

    pub fn schema(&self) -> &SchemaDescriptor {
        self.metadata.file_metadata().schema_descr()
    }

    /// The bytes that a row group's chunks span.
    pub fn row_group_range(&self, index: usize) -> Range<u64> {
        let chunks = self.metadata.row_group(index).columns().iter().map(chunk_range);
        let spanned = chunks.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        spanned.unwrap_or(0..0)
    }

    /// The schema of some top-level fields, as `Projection.file_schema` carries it.
    pub fn encode_schema(&self, roots: &[usize]) -> Result<Vec<u8>> {
        let fields = self.schema().root_schema().get_fields();
        let schema = schema_of(roots.iter().map(|&root| fields[root].clone()).collect())?;
        let mut bytes = Vec::new();
        ParquetMetaDataWriter::new(&mut bytes, &empty_metadata(schema)).finish()?;
        // The length and the magic that end a file are not part of the Thrift.
        bytes.truncate(bytes.len() - parquet::file::FOOTER_SIZE);
        Ok(bytes)
    }

    /// The chunks of one row group that `request` needs, given the file's `roots` that its schema
    /// was made from.
    pub fn chunks(
        &self,
        row_group: usize,
        roots: &[usize],
        request: &Request,
    ) -> Result<Vec<Chunk>> {
        let projection = &request.projection;
        let mut used: Vec<u32> = (0..projection.output_count).collect();
        request.conjuncts.iter().for_each(|filter| add_columns(filter, &mut used));
        let mut wanted = Vec::new();
        for column in used.iter().map(|&index| &projection.columns[index as usize]) {
            wanted.extend(leaves_of(column).into_iter().map(|leaf| (column.root, leaf)));
        }
        wanted.sort_unstable();
        wanted.dedup();
        let chunk = |(root, leaf): (u32, u32)| {
            let in_file = self.first_leaves[roots[root as usize]] + leaf as usize;
            Ok(Chunk { root, leaf, ..self.chunk(row_group, in_file)? })
        };
        wanted.into_iter().map(chunk).collect()
    }

    pub(crate) fn chunk(&self, row_group: usize, leaf: usize) -> Result<Chunk> {
        use Encoding::*;
        let stored = self.metadata.row_group(row_group).column(leaf);
        if stored.file_path().is_some_and(|path| !path.is_empty()) {
            return Err(Error::invalid("a column chunk lies in another file"));
        }
        let range = chunk_range(stored);
        let at = row_group * self.schema().num_columns() + leaf;
        let checksum = self.alignment.as_ref().map(|alignment| alignment.checksums[at]);
        // Eight bytes a value is near enough for numbers, and covers the offsets of strings.
        let unencoded = stored.unencoded_byte_array_data_bytes().unwrap_or(0);
        let expanded = unencoded.saturating_add(stored.num_values().saturating_mul(8));
        #[allow(deprecated)]
        let simple = |encoding| {
            matches!(encoding, PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | RLE | BIT_PACKED)
        };
        Ok(Chunk {
            offset: range.start,
            length: range.end - range.start,
            checksum: checksum.unwrap_or(0),
            has_checksum: checksum.is_some(),
            decoded_bytes: stored.uncompressed_size().max(expanded).max(0) as u64,
            root: 0,
            leaf: 0,
            codec: codec_of(stored.compression_codec())?,
            plain_or_dictionary: stored.encodings().next().is_some()
                && stored.encodings().all(simple),
        })
    }
}

/// Where a chunk lies. Some writers record an absent page's offset as zero.
pub fn chunk_range(chunk: &ColumnChunkMetaData) -> Range<u64> {
    let offsets = [chunk.dictionary_page_offset(), Some(chunk.data_page_offset())];
    let start =
        offsets.into_iter().flatten().filter(|&offset| offset > 0).min().unwrap_or(0) as u64;
    start..start + chunk.compressed_size().max(0) as u64
}

pub(crate) fn schema_of(fields: Vec<TypePtr>) -> Result<SchemaDescPtr> {
    let root = Type::group_type_builder("schema").with_fields(fields).build()?;
    Ok(Arc::new(SchemaDescriptor::new(Arc::new(root))))
}

pub(crate) fn empty_metadata(schema: SchemaDescPtr) -> ParquetMetaData {
    ParquetMetaData::new(FileMetaData::new(1, 0, None, None, schema, None), Vec::new())
}

/// The leaves of its top-level field that a column is made from, in order.
pub(crate) fn leaves_of(column: &Column) -> Vec<u32> {
    fn collect(origin: &Origin, leaves: &mut Vec<u32>) {
        leaves.extend(&origin.leaves);
        origin.children.iter().for_each(|child| collect(child, leaves));
    }
    let mut leaves = Vec::new();
    collect(&column.origin, &mut leaves);
    leaves.sort_unstable();
    leaves.dedup();
    leaves
}

pub fn add_columns(expression: &Expression, columns: &mut Vec<u32>) {
    expression.walk(&mut |node| columns.extend(&node.columns));
}

const CODECS: [(Codec, CompressionCodec); 7] = [
    (Codec::Uncompressed, CompressionCodec::UNCOMPRESSED),
    (Codec::Snappy, CompressionCodec::SNAPPY),
    (Codec::Gzip, CompressionCodec::GZIP),
    (Codec::Brotli, CompressionCodec::BROTLI),
    (Codec::Lz4, CompressionCodec::LZ4),
    (Codec::Zstd, CompressionCodec::ZSTD),
    (Codec::Lz4Raw, CompressionCodec::LZ4_RAW),
];

fn codec_of(stored: CompressionCodec) -> Result<Codec> {
    let known = CODECS.iter().find(|pair| pair.1 == stored).map(|pair| pair.0);
    known.ok_or_else(|| Error::invalid(format!("the {stored:?} codec is not supported")))
}

pub(crate) fn parquet_codec(codec: Codec) -> CompressionCodec {
    CODECS[codec as usize].1
}
