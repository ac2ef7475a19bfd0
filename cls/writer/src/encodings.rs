//! Chooses, for each column, between a dictionary and plain pages.
//!
//! A dictionary of mostly distinct values saves no room, and must be decompressed whole to read
//! even one row. Only encoding both ways tells, so that is done once for each file.

use parquet::arrow::arrow_writer::ArrowColumnChunk;

/// A dictionary is worth a trial from this size on. In a wide table all chunks are small, so it is
/// also from a lesser size on, if it takes a third of its chunk.
const LARGE_DICTIONARY_BYTES: u64 = 32 << 10;
const MIN_DICTIONARY_BYTES: u64 = 1 << 10;
/// Plain pages may be this much larger and still be chosen, for they can be skipped.
const PLAIN_ALLOWANCE: f64 = 1.05;

pub fn has_large_dictionary(chunk: &ArrowColumnChunk) -> bool {
    // The pages have no offsets yet, but the dictionary is what the data pages leave of the size.
    let pages = chunk.close().offset_index.iter().flat_map(|index| index.page_locations());
    let data_bytes: u64 = pages.map(|page| page.compressed_page_size as u64).sum();
    let enough = (data_bytes / 2).clamp(MIN_DICTIONARY_BYTES, LARGE_DICTIONARY_BYTES);
    stored_bytes(chunk) >= data_bytes + enough
}

pub fn prefers_plain(coded: &ArrowColumnChunk, plain: &ArrowColumnChunk) -> bool {
    stored_bytes(plain) as f64 <= PLAIN_ALLOWANCE * stored_bytes(coded) as f64
}

pub fn stored_bytes(chunk: &ArrowColumnChunk) -> u64 {
    chunk.close().metadata.compressed_size() as u64
}
