//! The Parquet settings of our files: only what every engine reads.

use offload_kernel::footer::Footer;
use offload_kernel::{Error, Result};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::basic::{BrotliLevel, Compression, GzipLevel, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{
    BloomFilterPosition, EnabledStatistics, WriterProperties, WriterPropertiesPtr,
};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr};

/// Small enough that a selective scan skips most pages, large enough to compress well.
const PAGE_BYTES: usize = 64 << 10;
/// As Iceberg's Java writer has it. Level 1 writes no faster here, and reads slower.
const ZSTD_LEVEL: i32 = 3;
const BLOOM_FALSE_POSITIVES: f64 = 0.01;
/// Bounds are cut to this length. A fixed-length value that was cut crashes pyarrow, so the
/// length grows to fit such columns, and those past the maximum get no statistics.
const BOUND_BYTES: usize = 64;
const MAX_BOUND_BYTES: usize = 256;

pub struct Options {
    pub schema: SchemaDescPtr,
    pub footer_entries: Option<Vec<KeyValue>>,
    pub object_size: u64,
    pub compression: Compression,
    pub bloom_leaves: Vec<usize>,
    pub max_rows: Option<usize>,
}

impl Options {
    pub fn parse_codec(name: &str, level: Option<i32>) -> Result<Compression> {
        let unsigned = level.map(i32::unsigned_abs);
        Ok(match name {
            "uncompressed" => Compression::UNCOMPRESSED,
            "snappy" => Compression::SNAPPY,
            "lz4" => Compression::LZ4_RAW,
            "gzip" => {
                Compression::GZIP(unsigned.map(GzipLevel::try_new).transpose()?.unwrap_or_default())
            }
            "brotli" => Compression::BROTLI(
                unsigned.map(BrotliLevel::try_new).transpose()?.unwrap_or_default(),
            ),
            "zstd" => Compression::ZSTD(ZstdLevel::try_new(level.unwrap_or(ZSTD_LEVEL))?),
            _ => return Err(Error::invalid(format!("the codec {name:?} is not supported"))),
        })
    }

    /// Whether row groups of this file can go into new files as they are. If so, those files
    /// record its Arrow types, which say where strings and lists are large.
    pub fn adopt(&mut self, footer: &Footer) -> bool {
        let is_aligned = footer.alignment.as_ref().map(|alignment| alignment.object_size)
            == Some(self.object_size);
        // Release 0.1 cut the bounds of long fixed-length values.
        let may_be_cut = self.schema.columns().iter().any(|leaf| fixed_bytes(leaf) > BOUND_BYTES);
        if !is_aligned || may_be_cut || footer.schema().root_schema() != self.schema.root_schema() {
            return false;
        }
        let is_types = |entry: &KeyValue| entry.key == ARROW_SCHEMA_META_KEY;
        let theirs = footer.metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let entries = self.footer_entries.get_or_insert_default();
        entries.retain(|entry| !is_types(entry));
        entries.extend(theirs.filter(|entry| is_types(entry)).cloned());
        true
    }

    pub(crate) fn open_file(
        &self,
        properties: WriterPropertiesPtr,
    ) -> Result<SerializedFileWriter<Vec<u8>>> {
        Ok(SerializedFileWriter::new(Vec::new(), self.schema.root_schema_ptr(), properties)?)
    }

    pub(crate) fn writer_properties(&self, dictionaries: bool) -> WriterProperties {
        let mut properties = WriterProperties::builder()
            .set_compression(self.compression)
            .set_dictionary_enabled(dictionaries)
            .set_data_page_size_limit(PAGE_BYTES)
            .set_key_value_metadata(self.footer_entries.clone())
            // The client reads Bloom filters; between row groups they would take an object's room.
            .set_bloom_filter_position(BloomFilterPosition::End);
        for &leaf in &self.bloom_leaves {
            let path = self.schema.column(leaf).path().clone();
            properties = properties.set_column_bloom_filter_fpp(path, BLOOM_FALSE_POSITIVES);
        }
        let mut bound_bytes = BOUND_BYTES;
        for leaf in self.schema.columns() {
            if fixed_bytes(leaf) > MAX_BOUND_BYTES {
                let path = leaf.path().clone();
                properties =
                    properties.set_column_statistics_enabled(path, EnabledStatistics::None);
            } else {
                bound_bytes = bound_bytes.max(fixed_bytes(leaf));
            }
        }
        properties
            .set_statistics_truncate_length(Some(bound_bytes))
            .set_column_index_truncate_length(Some(bound_bytes))
            .build()
    }
}

/// Zero for values that have no fixed length.
fn fixed_bytes(leaf: &ColumnDescPtr) -> usize {
    leaf.type_length().max(0) as usize
}
