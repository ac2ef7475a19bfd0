//! One Parquet file, handed over a row group at a time, padded and sealed.

use std::mem::take;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use offload_kernel::footer::chunk_range;
use offload_kernel::seal::{Seal, checksum};
use offload_kernel::{Error, Result};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::file::properties::WriterPropertiesPtr;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;

use crate::properties::{Options, writer_properties};

/// What all files of one writer share.
pub struct Layout {
    pub parquet_schema: TypePtr,
    pub arrow_schema: SchemaRef,
    pub properties: WriterPropertiesPtr,
}

impl Layout {
    pub fn new(options: &Options, sample: &[RecordBatch]) -> Result<Self> {
        Ok(Self {
            parquet_schema: options.schema.root_schema_ptr(),
            arrow_schema: sample[0].schema(),
            properties: Arc::new(writer_properties(options)),
        })
    }
}

pub struct FileWriter {
    writer: SerializedFileWriter<Vec<u8>>,
    encoders: ArrowRowGroupWriterFactory,
    checksums: Vec<u64>,
}

impl FileWriter {
    pub fn new(layout: &Layout) -> Result<Self> {
        let writer = SerializedFileWriter::new(
            Vec::new(),
            layout.parquet_schema.clone(),
            layout.properties.clone(),
        )?;
        let encoders = ArrowRowGroupWriterFactory::try_new(&writer, layout.arrow_schema.clone())?;
        Ok(Self { writer, encoders, checksums: Vec::new() })
    }

    pub fn position(&self) -> u64 {
        self.writer.bytes_written() as u64
    }

    /// Encode a row group without adding it to the file.
    pub fn encode(
        &self,
        batches: impl Iterator<Item = RecordBatch>,
    ) -> Result<Vec<ArrowColumnChunk>> {
        let mut encoders =
            self.encoders.create_column_writers(self.writer.flushed_row_groups().len())?;
        for batch in batches {
            let mut next = encoders.iter_mut();
            for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
                for leaf in compute_leaves(field, array)? {
                    next.next()
                        .ok_or_else(|| Error::invalid("a batch has other columns than the file"))?
                        .write(&leaf)?;
                }
            }
        }
        encoders.into_iter().map(|encoder| Ok(encoder.close()?)).collect()
    }

    /// Add a row group of `bytes`, in the next object if it does not fit in this one.
    pub fn append(
        &mut self,
        chunks: Vec<ArrowColumnChunk>,
        bytes: u64,
        object_size: u64,
    ) -> Result<Vec<u8>> {
        let room = object_size - self.position() % object_size;
        // One row that is larger than any object crosses objects wherever it starts.
        if bytes > room && bytes <= object_size {
            self.writer.write_all(&vec![0; room as usize])?;
        }
        let mut row_group = self.writer.next_row_group()?;
        for chunk in chunks {
            chunk.append_to_row_group(&mut row_group)?;
        }
        let metadata = row_group.close()?;
        self.writer.flush()?;
        let written = take(self.writer.inner_mut());
        let start = self.position() - written.len() as u64;
        for range in metadata.columns().iter().map(chunk_range) {
            self.checksums.push(checksum(
                &written[(range.start - start) as usize..(range.end - start) as usize],
            ));
        }
        Ok(written)
    }

    pub fn finish(mut self, object_size: u64) -> Result<Vec<u8>> {
        let seal = Seal { object_size, checksums: self.checksums };
        let entry = seal.to_entry(self.writer.flushed_row_groups());
        self.writer.append_key_value_metadata(entry);
        Ok(self.writer.into_inner()?)
    }
}
