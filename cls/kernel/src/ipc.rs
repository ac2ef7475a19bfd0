//! Arrow IPC, in which literals arrive and rows leave.

use arrow_array::RecordBatch;
use arrow_ipc::CompressionType;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow_schema::Schema;
use offload_protocol::Compression;

use crate::{Error, Result};

/// The only batch of a stream.
pub fn read_batch(bytes: &[u8]) -> Result<RecordBatch> {
    let batch = StreamReader::try_new(bytes, None)?.next();
    Ok(batch.ok_or_else(|| Error::invalid("the request lacks its literals"))??)
}

const MAX_PACKED_ROWS: usize = 256;
const MAX_PACKED_BYTES: usize = 1 << 20;

/// A few rows are mostly metadata and padding, which Arrow's own compression leaves alone.
pub fn is_worth_packing(batch: &RecordBatch) -> bool {
    batch.num_rows() <= MAX_PACKED_ROWS && batch.get_array_memory_size() <= MAX_PACKED_BYTES
}

/// A stream of one batch as one zstd frame, and the stream's length.
pub fn packed(batch: &RecordBatch) -> Result<(Vec<u8>, usize)> {
    let mut writer = writer(batch.schema_ref(), Compression::Plain)?;
    writer.write(batch)?;
    let stream = writer.into_inner()?;
    Ok((zstd::bulk::compress(&stream, 1)?, stream.len()))
}

pub fn writer(schema: &Schema, compression: Compression) -> Result<StreamWriter<Vec<u8>>> {
    let options = IpcWriteOptions::default().try_with_compression(match compression {
        Compression::Plain => None,
        Compression::Lz4 => Some(CompressionType::LZ4_FRAME),
        Compression::Zstd => Some(CompressionType::ZSTD),
    })?;
    Ok(StreamWriter::try_new_with_options(Vec::new(), schema, options)?)
}
