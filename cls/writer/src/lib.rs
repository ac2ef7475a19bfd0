//! Writes Parquet files in which no row group crosses an object, with little padding between.
//!
//! An encoder's size estimates are too rough to fill an object. So rows are buffered, a likely
//! number of them is encoded and measured, and the number is corrected if the result does not fit
//! or leaves too much room. Row groups of one table are alike, so most are encoded once.

mod buffer;
mod file;
mod properties;

use arrow_array::RecordBatch;
use offload_kernel::{Error, Result};
use parquet::arrow::arrow_writer::ArrowColumnChunk;

use crate::buffer::RowBuffer;
use crate::file::{FileWriter, Layout};
pub use crate::properties::Options;

/// The share of the room that a row group aims at, and the least that it settles for.
const AIM: f64 = 0.985;
const ENOUGH: f64 = 0.95;
const MAX_TRIES: usize = 4;
/// A smaller share of an object than this is padded, not given a row group.
const MIN_ROOM: f64 = 1.0 - ENOUGH;
/// Rows that compress very well would take any amount of memory before they fill an object. They
/// go into several row groups that share it.
const MAX_BUFFER_BYTES: usize = 96 << 20;
const MAX_ROWS: usize = 4 << 20;
const SAMPLE_ROWS: usize = 16 << 10;

pub struct AlignedWriter {
    options: Options,
    /// Made from the first rows, whose Arrow types and values decide it.
    layout: Option<Layout>,
    file: Option<FileWriter>,
    buffer: RowBuffer,
    /// Of the last rows encoded.
    bytes_per_row: f64,
}

struct Encoded {
    chunks: Vec<ArrowColumnChunk>,
    rows: usize,
    bytes: u64,
}

impl AlignedWriter {
    pub fn new(options: Options) -> Self {
        Self { options, layout: None, file: None, buffer: RowBuffer::default(), bytes_per_row: 0.0 }
    }

    pub fn push(&mut self, batch: RecordBatch) {
        self.buffer.push(batch);
    }

    /// The file's next bytes: padding, then a row group. `None` until enough rows are buffered to
    /// fill the object, or with `flush`, when none are.
    pub fn next_row_group(&mut self, flush: bool) -> Result<Option<Vec<u8>>> {
        let max_rows = self.options.max_rows.unwrap_or(MAX_ROWS).clamp(1, MAX_ROWS);
        let available = self.buffer.rows().min(max_rows);
        let no_more = flush || available == max_rows || self.buffer.bytes() >= MAX_BUFFER_BYTES;
        let sampling = self.layout.is_none() && available < SAMPLE_ROWS;
        if available == 0 || (sampling && !no_more) {
            return Ok(None);
        }
        self.open_file()?;
        if self.bytes_per_row == 0.0 {
            self.encode(available.min(SAMPLE_ROWS))?;
        }
        let object_size = self.options.object_size;
        let mut room = object_size - self.file().position() % object_size;
        if (room as f64) < MIN_ROOM * object_size as f64 {
            room = object_size;
        }
        let Some(encoded) = self.fill(room, available, no_more)? else { return Ok(None) };
        self.buffer.discard(encoded.rows);
        let file = self.file.as_mut().expect("opened above");
        file.append(encoded.chunks, encoded.bytes, object_size).map(Some)
    }

    /// The file's last bytes. The next row group starts a new file.
    pub fn finish_file(&mut self) -> Result<Vec<u8>> {
        let file = self.file.take().ok_or_else(|| Error::invalid("the file has no row group"))?;
        file.finish(self.options.object_size)
    }

    fn open_file(&mut self) -> Result<()> {
        if self.layout.is_none() {
            let sample: Vec<_> = self.buffer.first(SAMPLE_ROWS).collect();
            self.layout = Some(Layout::new(&self.options, &sample)?);
        }
        if self.file.is_none() {
            self.file = self.layout.as_ref().map(FileWriter::new).transpose()?;
        }
        Ok(())
    }

    fn file(&self) -> &FileWriter {
        self.file.as_ref().expect("a file is opened before rows are encoded")
    }

    /// The rows that best fill `room`, or one row if even that is too large.
    fn fill(&mut self, room: u64, available: usize, no_more: bool) -> Result<Option<Encoded>> {
        let mut best: Option<Encoded> = None;
        let mut too_many = usize::MAX;
        for tries in 1.. {
            let mut rows = (AIM * room as f64 / self.bytes_per_row) as usize;
            if rows > available && !no_more && too_many > available {
                return Ok(None);
            }
            let fitting = best.as_ref().map_or(0, |encoded| encoded.rows);
            if rows >= too_many || rows <= fitting || tries > MAX_TRIES {
                // Rows differ in size, so the average misleads: halve the interval instead.
                rows = fitting.midpoint(too_many.min(available + 1));
            }
            let rows = rows.clamp(1, available);
            if rows == fitting {
                break;
            }
            let encoded = self.encode(rows)?;
            if encoded.bytes > room && rows > 1 {
                too_many = rows;
                continue;
            }
            let enough = encoded.bytes as f64 >= ENOUGH * room as f64;
            best = Some(encoded);
            if enough || (rows == available && no_more) || tries >= MAX_TRIES {
                break;
            }
        }
        Ok(best)
    }

    fn encode(&mut self, rows: usize) -> Result<Encoded> {
        let chunks = self.file().encode(self.buffer.first(rows))?;
        let bytes =
            chunks.iter().map(|chunk| chunk.close().metadata.compressed_size() as u64).sum();
        self.bytes_per_row = (bytes as f64).max(1.0) / rows as f64;
        Ok(Encoded { chunks, rows, bytes })
    }
}
