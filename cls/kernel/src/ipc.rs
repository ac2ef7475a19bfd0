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

/// A stream this short is mostly metadata and padding, which Arrow's own compression leaves alone.
const MAX_PACKED_BYTES: usize = 16 << 10;

/// A short stream as one zstd frame. `None` for any other.
pub fn packed(stream: &[u8]) -> Result<Option<Vec<u8>>> {
    let is_short = (1..=MAX_PACKED_BYTES).contains(&stream.len());
    Ok(is_short.then(|| zstd::bulk::compress(stream, 1)).transpose()?)
}

pub fn writer(schema: &Schema, compression: Compression) -> Result<StreamWriter<Vec<u8>>> {
    let options = IpcWriteOptions::default().try_with_compression(match compression {
        Compression::Plain => None,
        Compression::Lz4 => Some(CompressionType::LZ4_FRAME),
        Compression::Zstd => Some(CompressionType::ZSTD),
    })?;
    Ok(StreamWriter::try_new_with_options(Vec::new(), schema, options)?)
}
