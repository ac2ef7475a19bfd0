//! Fetches column chunks when they are first needed, and verifies them.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use offload_protocol::Chunk;

use crate::seal::checksum;
use crate::{Error, Result};

/// Reading over a gap this small costs less than another read.
const MAX_GAP_BYTES: u64 = 32 << 10;

/// The object or file that holds a row group.
pub trait Input {
    /// The bytes of `range`, or fewer where the input ends.
    fn read(&mut self, range: Range<u64>) -> Result<Bytes>;
}

/// A top-level field, and a leaf within it.
pub type ChunkKey = (u32, u32);

pub struct Chunks {
    described: BTreeMap<ChunkKey, Chunk>,
    fetched: BTreeMap<ChunkKey, Bytes>,
}

impl Chunks {
    pub fn new(chunks: &[Chunk]) -> Self {
        let described = chunks.iter().map(|chunk| ((chunk.root, chunk.leaf), *chunk)).collect();
        Self { described, fetched: BTreeMap::new() }
    }

    pub fn describe(&self, key: ChunkKey) -> Result<&Chunk> {
        self.described.get(&key).ok_or_else(|| Error::invalid("the request lacks a column chunk"))
    }

    /// The bytes of a chunk that has been fetched.
    pub fn bytes(&self, key: ChunkKey) -> Bytes {
        self.fetched[&key].clone()
    }

    pub fn fetch(&mut self, keys: &[ChunkKey], input: &mut dyn Input) -> Result<()> {
        let missing = keys.iter().filter(|key| !self.fetched.contains_key(key));
        let mut chunks =
            missing.map(|&key| self.describe(key).copied()).collect::<Result<Vec<_>>>()?;
        chunks.sort_unstable_by_key(|chunk| chunk.offset);
        let end = |chunk: &Chunk| chunk.offset.saturating_add(chunk.length);
        for run in chunks.chunk_by(|a, b| b.offset <= end(a).saturating_add(MAX_GAP_BYTES)) {
            let range = run[0].offset..run.iter().map(end).max().unwrap_or(0);
            let bytes = input.read(range.clone())?;
            if (bytes.len() as u64) < range.end - range.start {
                return Err(Error::ShortInput);
            }
            for chunk in run {
                let start = (chunk.offset - range.start) as usize;
                let stored = bytes.slice(start..start + chunk.length as usize);
                if chunk.has_checksum && checksum(&stored) != chunk.checksum {
                    return Err(Error::ChecksumMismatch);
                }
                self.fetched.insert((chunk.root, chunk.leaf), stored);
            }
        }
        Ok(())
    }
}
