//! Arrow IPC, in which literals arrive and rows leave; and the packing of requests and replies.

use arrow_array::RecordBatch;
use arrow_ipc::CompressionType;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow_schema::Schema;
use offload_protocol::{Compression, MAX_REQUEST_BYTES, Request};

use crate::{Error, Result};

/// The only batch of a stream.
pub fn read_batch(bytes: &[u8]) -> Result<RecordBatch> {
    let batch = StreamReader::try_new(bytes, None)?.next();
    Ok(batch.ok_or_else(|| Error::invalid("the request lacks its literals"))??)
}

/// With this many columns a request is tens of kilobytes, nearly all of them repetition.
const MIN_PACKED_COLUMNS: usize = 100;

/// The request as it travels: for a wide table, packed inside another.
pub fn encode_request(request: &mut Request) -> Result<Vec<u8>> {
    let plain = request.encode();
    if request.projection.columns.len() < MIN_PACKED_COLUMNS || plain.len() > MAX_REQUEST_BYTES {
        return Ok(plain);
    }
    Ok(Request { packed: Some(zstd::bulk::compress(&plain, 1)?), ..Request::default() }.encode())
}

pub fn unpack_request(packed: &[u8]) -> Result<Vec<u8>> {
    let stated = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten().unwrap_or(0);
    Ok(zstd::bulk::decompress(packed, MAX_REQUEST_BYTES.min(stated as usize))?)
}

const MAX_PACKED_ROWS: usize = 256;
const MAX_PACKED_BYTES: usize = 4 << 20;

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
