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

pub fn writer(schema: &Schema, compression: Compression) -> Result<StreamWriter<Vec<u8>>> {
    let options = IpcWriteOptions::default().try_with_compression(match compression {
        Compression::Plain => None,
        Compression::Lz4 => Some(CompressionType::LZ4_FRAME),
        Compression::Zstd => Some(CompressionType::ZSTD),
    })?;
    Ok(StreamWriter::try_new_with_options(Vec::new(), schema, options)?)
}
