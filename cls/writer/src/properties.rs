//! The Parquet settings of our files: only what every engine reads.

use offload_kernel::{Error, Result};
use parquet::basic::{BrotliLevel, Compression, GzipLevel, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{BloomFilterPosition, WriterProperties};
use parquet::schema::types::SchemaDescPtr;

/// Small enough that a selective scan skips most pages, large enough to compress well.
const PAGE_BYTES: usize = 64 << 10;
/// As Iceberg's Java writer has it. Level 1 writes no faster here, and reads slower.
const ZSTD_LEVEL: i32 = 3;
const BLOOM_FALSE_POSITIVES: f64 = 0.01;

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
}

pub fn writer_properties(options: &Options, dictionaries: bool) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(options.compression)
        .set_dictionary_enabled(dictionaries)
        .set_data_page_size_limit(PAGE_BYTES)
        .set_key_value_metadata(options.footer_entries.clone())
        // The client reads Bloom filters; between row groups they would take an object's room.
        .set_bloom_filter_position(BloomFilterPosition::End);
    for &leaf in &options.bloom_leaves {
        let path = options.schema.column(leaf).path().clone();
        properties = properties.set_column_bloom_filter_fpp(path, BLOOM_FALSE_POSITIVES);
    }
    properties.build()
}
