//! A chunk with its pages decompressed, as the scan server's cache holds it.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use offload_protocol::Chunk;
use parquet::basic::Type as Physical;
use parquet::column::page::{CompressedPage, PageWriter};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::Type;

use crate::alignment::checksum;
use crate::footer::{parquet_codec, schema_of};
use crate::{Error, Result};

/// Write the chunk as its writer would have without a codec, and return that size.
pub fn unpack(
    chunk: &Chunk,
    stored: Bytes,
    sink: impl Write + Send,
    max_bytes: u64,
) -> Result<u64> {
    if chunk.has_checksum && checksum(&stored) != chunk.checksum {
        return Err(Error::ChecksumMismatch);
    }
    // Only the statistics of pages depend on the column's type, and those are skipped.
    let any_column = Type::primitive_type_builder("", Physical::BYTE_ARRAY).build()?;
    let metadata = ColumnChunkMetaData::builder(schema_of(vec![any_column.into()])?.column(0))
        .set_compression_codec(parquet_codec(chunk.codec))
        .set_total_compressed_size(stored.len() as i64)
        .build()?;
    let mut sink = TrackedWrite::new(sink);
    for page in SerializedPageReader::new(Arc::new(stored), &metadata, 0, None)? {
        let page = page?;
        let size = page.buffer().len();
        if (sink.bytes_written() + size) as u64 > max_bytes {
            return Err(Error::TooLarge("the chunk"));
        }
        SerializedPageWriter::new(&mut sink).write_page(CompressedPage::new(page, size))?;
    }
    sink.flush()?;
    Ok(sink.bytes_written() as u64)
}
