//! One Parquet file, handed over a row group at a time, padded and sealed.

use std::mem::take;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use offload_kernel::alignment::{Alignment, checksum};
use offload_kernel::footer::chunk_range;
use offload_kernel::{Error, Result};
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowLeafColumn, ArrowRowGroupWriterFactory,
    compute_leaves,
};
use parquet::file::writer::SerializedFileWriter;

use crate::encodings::{has_large_dictionary, prefers_plain};
use crate::properties::{Options, writer_properties};

pub struct FileWriter {
    writer: SerializedFileWriter<Vec<u8>>,
    coded_encoders: ArrowRowGroupWriterFactory,
    plain_encoders: ArrowRowGroupWriterFactory,
    /// For each leaf: whether it is written without a dictionary, once that has been tried.
    plain: Vec<Option<bool>>,
    checksums: Vec<u64>,
}

impl FileWriter {
    pub fn new(options: &Options, arrow_schema: SchemaRef) -> Result<Self> {
        let open = |dictionaries| {
            let properties = Arc::new(writer_properties(options, dictionaries));
            SerializedFileWriter::new(Vec::new(), options.schema.root_schema_ptr(), properties)
        };
        let writer = open(true)?;
        Ok(Self {
            coded_encoders: ArrowRowGroupWriterFactory::try_new(&writer, arrow_schema.clone())?,
            plain_encoders: ArrowRowGroupWriterFactory::try_new(&open(false)?, arrow_schema)?,
            plain: vec![None; options.schema.num_columns()],
            checksums: Vec::new(),
            writer,
        })
    }

    pub fn position(&self) -> u64 {
        self.writer.bytes_written() as u64
    }

    /// Encode a row group without adding it to the file. A sample is too small to decide encodings.
    pub fn encode(
        &mut self,
        batches: &[RecordBatch],
        is_sample: bool,
    ) -> Result<Vec<ArrowColumnChunk>> {
        let mut leaves: Vec<Vec<ArrowLeafColumn>> = self.plain.iter().map(|_| Vec::new()).collect();
        for batch in batches {
            let mut next = leaves.iter_mut();
            for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
                for piece in compute_leaves(field, array)? {
                    next.next()
                        .ok_or_else(|| Error::invalid("a batch has other columns than the file"))?
                        .push(piece);
                }
            }
        }
        let index = self.writer.flushed_row_groups().len();
        let coded = self.coded_encoders.create_column_writers(index)?;
        let encoders = coded.into_iter().zip(self.plain_encoders.create_column_writers(index)?);
        let chunks =
            encoders.zip(leaves).zip(&mut self.plain).map(|(((coded, plain), pieces), choice)| {
                if *choice == Some(true) {
                    return encode_leaf(plain, &pieces);
                }
                let coded = encode_leaf(coded, &pieces)?;
                if choice.is_some() || is_sample || !has_large_dictionary(&coded) {
                    return Ok(coded);
                }
                let plain = encode_leaf(plain, &pieces)?;
                Ok(if *choice.insert(prefers_plain(&coded, &plain)) { plain } else { coded })
            });
        chunks.collect()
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
        let alignment = Alignment { object_size, checksums: self.checksums };
        let entry = alignment.to_entry(self.writer.flushed_row_groups());
        self.writer.append_key_value_metadata(entry);
        Ok(self.writer.into_inner()?)
    }
}

fn encode_leaf(
    mut encoder: ArrowColumnWriter,
    pieces: &[ArrowLeafColumn],
) -> Result<ArrowColumnChunk> {
    pieces.iter().try_for_each(|piece| encoder.write(piece))?;
    Ok(encoder.close()?)
}
