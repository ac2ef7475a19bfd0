//! Writes Parquet files in which no row group crosses an object, with little padding between.
//!
//! An encoder's size estimates are too rough to fill an object. So rows are buffered, a likely
//! number of them is encoded and measured, and the number is corrected if the result does not fit
//! or leaves too much room. Row groups of one table are alike, so most are encoded once.

mod buffer;
mod encodings;
mod file;
mod properties;

use std::sync::Arc;

use arrow_array::RecordBatch;
use offload_kernel::footer::Footer;
use offload_kernel::{Error, Input, Result};
use parquet::arrow::arrow_writer::ArrowColumnChunk;
use parquet::file::metadata::RowGroupMetaData;

use crate::buffer::RowBuffer;
use crate::encodings::{Choice, Encoder, stored_bytes};
use crate::file::FileWriter;
pub use crate::properties::Options;

/// The share of the room that a row group aims at, and the least that it settles for.
const AIM: f64 = 0.985;
const ENOUGH: f64 = 0.95;
/// The last rows are tried together if they seem to need no more than this share of the room.
const DOUBT: f64 = 1.02;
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
    file: Option<FileWriter>,
    encoder: Option<Encoder>,
    /// One for each leaf.
    choices: Vec<Option<Choice>>,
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
        let choices = vec![None; options.schema.num_columns()];
        Self {
            options,
            file: None,
            encoder: None,
            choices,
            buffer: RowBuffer::default(),
            bytes_per_row: 0.0,
        }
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
        let sampling = self.bytes_per_row == 0.0 && available < SAMPLE_ROWS;
        if available == 0 || (sampling && !no_more) {
            return Ok(None);
        }
        let object_size = self.options.object_size;
        if self.bytes_per_row == 0.0 && no_more && self.buffer.bytes() as u64 <= object_size / 2 {
            // These rows will hardly fail to fit, so a sample would only be encoded twice.
            self.bytes_per_row = self.buffer.bytes().max(1) as f64 / self.buffer.rows() as f64;
        } else if self.bytes_per_row == 0.0 {
            self.encode(available.min(SAMPLE_ROWS), true)?;
        }
        let mut room = object_size - self.file()?.position() % object_size;
        if (room as f64) < MIN_ROOM * object_size as f64 {
            room = object_size;
        }
        let Some(encoded) = self.fill(room, available, no_more)? else { return Ok(None) };
        self.buffer.discard(encoded.rows);
        self.file()?.append(encoded.chunks, encoded.bytes).map(Some)
    }

    /// Whether `copy_row_group` can take this file's row groups. Ask before the first is written.
    pub fn adopt(&mut self, footer: &Footer) -> bool {
        let is_adopted = self.options.adopt(footer);
        if is_adopted && let Some(group) = footer.metadata.row_groups().first() {
            // Rows that take a row group's place are like its neighbours', and need no trials.
            self.bytes_per_row = bytes_per_row(group);
            self.choices = group.columns().iter().map(|chunk| Choice::of(chunk, group)).collect();
        }
        is_adopted
    }

    /// The file's next bytes: padding, then a row group of an adopted file. No row may be waiting.
    pub fn copy_row_group(
        &mut self,
        footer: &Footer,
        index: usize,
        input: &mut dyn Input,
    ) -> Result<Vec<u8>> {
        self.bytes_per_row = bytes_per_row(footer.metadata.row_group(index));
        self.file()?.copy(footer, index, input)
    }

    /// The row groups of the file being written.
    pub fn row_groups(&self) -> &[RowGroupMetaData] {
        self.file.as_ref().map_or(&[], FileWriter::row_groups)
    }

    /// The file's last bytes. The next row group starts a new file.
    pub fn finish_file(&mut self) -> Result<Vec<u8>> {
        let file = self.file.take().ok_or_else(|| Error::invalid("the file has no row group"))?;
        // Values drift in a large table. Between small files, a new trial would double the work.
        if file.position() > self.options.object_size {
            self.choices.fill(None);
        }
        if self.buffer.rows() == 0 {
            self.bytes_per_row = 0.0;
        }
        file.finish()
    }

    fn file(&mut self) -> Result<&mut FileWriter> {
        if self.file.is_none() {
            let writer = self.options.open_file(Arc::new(self.options.writer_properties(true)))?;
            self.file = Some(FileWriter::new(writer, self.options.object_size));
        }
        Ok(self.file.as_mut().expect("just opened"))
    }

    /// The rows that best fill `room`, or one row if even that is too large.
    fn fill(&mut self, room: u64, available: usize, no_more: bool) -> Result<Option<Encoded>> {
        let mut best: Option<Encoded> = None;
        let mut too_many = usize::MAX;
        for tries in 1.. {
            let mut rows = (AIM * room as f64 / self.bytes_per_row) as usize;
            let may_take_all = no_more && available < too_many;
            if may_take_all && self.may_fit(available, room) {
                rows = available;
            }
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
            let encoded = self.encode(rows, false)?;
            if encoded.bytes > room && rows > 1 {
                too_many = rows;
                continue;
            }
            // The last few rows should not get an object of their own.
            let rest_fits = may_take_all && self.may_fit(available, room);
            let enough = encoded.bytes as f64 >= ENOUGH * room as f64 && !rest_fits;
            best = Some(encoded);
            if enough || (rows == available && no_more) || tries >= MAX_TRIES {
                break;
            }
        }
        Ok(best)
    }

    fn may_fit(&self, rows: usize, room: u64) -> bool {
        rows as f64 * self.bytes_per_row <= DOUBT * room as f64
    }

    fn encode(&mut self, rows: usize, is_sample: bool) -> Result<Encoded> {
        let batches: Vec<_> = self.buffer.first(rows).collect();
        let encoder = match &mut self.encoder {
            Some(encoder) if encoder.takes(&batches[0]) => encoder,
            other => other.insert(Encoder::new(&self.options, batches[0].schema())?),
        };
        let chunks = encoder.encode(&batches, &mut self.choices, is_sample)?;
        let bytes = chunks.iter().map(stored_bytes).sum();
        self.bytes_per_row = (bytes as f64).max(1.0) / rows as f64;
        Ok(Encoded { chunks, rows, bytes })
    }
}

fn bytes_per_row(group: &RowGroupMetaData) -> f64 {
    group.compressed_size().max(1) as f64 / group.num_rows().max(1) as f64
}
