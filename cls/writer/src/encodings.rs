//! Encodes row groups, choosing for each column between a dictionary and plain pages.
//!
//! A dictionary of mostly distinct values saves no room, and must be decompressed whole to read
//! even one row. Only encoding both ways tells, so that is done once, and the choice is kept.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use offload_kernel::{Error, Result};
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowLeafColumn, ArrowRowGroupWriterFactory,
    compute_leaves,
};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use crate::properties::Options;

/// A dictionary is worth a trial from this size on. In a wide table all chunks are small, so it is
/// also from a lesser size on, if it takes a third of its chunk.
const LARGE_DICTIONARY_BYTES: u64 = 32 << 10;
const MIN_DICTIONARY_BYTES: u64 = 1 << 10;
/// Plain pages may be this much larger and still be chosen, for they can be skipped.
const PLAIN_ALLOWANCE: f64 = 1.05;
/// A choice says little about row groups that are this many times larger than the one tried.
const MAX_GROWTH: usize = 4;
/// Fewer values than this are not worth a thread.
const VALUES_PER_THREAD: usize = 128 << 10;
const MAX_THREADS: usize = 4;

#[derive(Clone, Copy)]
pub struct Choice {
    is_plain: bool,
    rows_tried: usize,
}

impl Choice {
    /// The choice that a stored chunk shows.
    pub fn of(chunk: &ColumnChunkMetaData, group: &RowGroupMetaData) -> Option<Self> {
        let rows_tried = group.num_rows().try_into().ok()?;
        Some(Self { is_plain: chunk.dictionary_page_offset().is_none(), rows_tried })
    }
}

pub struct Encoder {
    schema: SchemaRef,
    coded: ArrowRowGroupWriterFactory,
    plain: ArrowRowGroupWriterFactory,
}

impl Encoder {
    pub fn new(options: &Options, schema: SchemaRef) -> Result<Self> {
        let factory = |dictionaries| -> Result<_> {
            let file = options.open_file(Arc::new(options.writer_properties(dictionaries)))?;
            Ok(ArrowRowGroupWriterFactory::try_new(&file, schema.clone())?)
        };
        let (coded, plain) = (factory(true)?, factory(false)?);
        Ok(Self { schema, coded, plain })
    }

    pub fn takes(&self, batch: &RecordBatch) -> bool {
        *batch.schema_ref() == self.schema
    }

    /// A sample is too small to decide encodings.
    pub fn encode(
        &self,
        batches: &[RecordBatch],
        choices: &mut [Option<Choice>],
        is_sample: bool,
    ) -> Result<Vec<ArrowColumnChunk>> {
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        let leaves = leaves_of(batches, choices.len())?;
        let threads = (rows * leaves.len() / VALUES_PER_THREAD).clamp(1, max_threads());
        let coded = self.coded.create_column_writers(0)?;
        let encoders = coded.into_iter().zip(self.plain.create_column_writers(0)?);
        let jobs = encoders.zip(leaves).zip(choices);
        in_parallel(jobs, threads, |(((coded, plain), pieces), choice)| {
            let known = choice.filter(|choice| rows <= MAX_GROWTH * choice.rows_tried);
            if known.is_some_and(|choice| choice.is_plain) {
                return encode_leaf(plain, &pieces);
            }
            let coded = encode_leaf(coded, &pieces)?;
            if known.is_some() || is_sample || !has_large_dictionary(&coded) {
                return Ok(coded);
            }
            let plain = encode_leaf(plain, &pieces)?;
            let is_plain =
                stored_bytes(&plain) as f64 <= PLAIN_ALLOWANCE * stored_bytes(&coded) as f64;
            *choice = Some(Choice { is_plain, rows_tried: rows });
            Ok(if is_plain { plain } else { coded })
        })
    }
}

pub fn stored_bytes(chunk: &ArrowColumnChunk) -> u64 {
    chunk.close().metadata.compressed_size() as u64
}

/// For each leaf, its piece of each batch.
fn leaves_of(batches: &[RecordBatch], count: usize) -> Result<Vec<Vec<ArrowLeafColumn>>> {
    let mut leaves: Vec<Vec<ArrowLeafColumn>> = (0..count).map(|_| Vec::new()).collect();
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
    Ok(leaves)
}

fn encode_leaf(
    mut encoder: ArrowColumnWriter,
    pieces: &[ArrowLeafColumn],
) -> Result<ArrowColumnChunk> {
    pieces.iter().try_for_each(|piece| encoder.write(piece))?;
    Ok(encoder.close()?)
}

fn has_large_dictionary(chunk: &ArrowColumnChunk) -> bool {
    // The pages have no offsets yet, but the dictionary is what the data pages leave of the size.
    let pages = chunk.close().offset_index.iter().flat_map(|index| index.page_locations());
    let data_bytes: u64 = pages.map(|page| page.compressed_page_size as u64).sum();
    let enough = (data_bytes / 2).clamp(MIN_DICTIONARY_BYTES, LARGE_DICTIONARY_BYTES);
    stored_bytes(chunk) >= data_bytes + enough
}

fn max_threads() -> usize {
    static COUNT: OnceLock<usize> = OnceLock::new();
    *COUNT.get_or_init(|| thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS))
}

/// The results of `work` for each job, in order. The calling thread is one of `threads`.
fn in_parallel<Job, Done: Send>(
    jobs: impl Iterator<Item = Job> + Send,
    threads: usize,
    work: impl Fn(Job) -> Result<Done> + Sync,
) -> Result<Vec<Done>> {
    let jobs = Mutex::new(jobs.enumerate());
    let drain = || -> Vec<_> {
        let taken = std::iter::from_fn(|| jobs.lock().ok()?.next());
        taken.map(|(at, job)| (at, work(job))).collect()
    };
    let mut results = thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(drain)).collect();
        let mut results = drain();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|result| result.0);
    results.into_iter().map(|result| result.1).collect()
}
