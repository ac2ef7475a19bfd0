//! Bloom filters of join keys. A key sets four bits of one word, so a test reads memory once.
//! Integers hash by value, whatever their width.

use arrow_array::{Array, ArrayRef};
use arrow_buffer::BooleanBuffer;
use twox_hash::XxHash3_64;

use super::test::ValueTest;
use crate::lanes::{Lanes, each_bytes, mistyped};
use crate::{Error, Result};

/// Sixteen bits a key let about one in 200 other values through.
const KEYS_PER_WORD: usize = 4;

/// The filter that holds `keys`, which have no nulls.
pub fn bloom_filter(keys: &ArrayRef) -> Result<Vec<u8>> {
    let mut words = vec![0u64; keys.len() / KEYS_PER_WORD + 1];
    for hash in hashes(keys)? {
        let (word, bits) = place(hash, words.len());
        words[word] |= bits;
    }
    Ok(words.iter().flat_map(|word| word.to_le_bytes()).collect())
}

pub fn compile(filter: &[u8]) -> Result<ValueTest> {
    let words: Vec<u64> = filter.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    if words.is_empty() {
        return Err(Error::invalid("a Bloom filter is empty"));
    }
    Ok(Box::new(move |array| {
        let hashes = hashes(array)?;
        Ok(BooleanBuffer::collect_bool(hashes.len(), |row| {
            let (word, bits) = place(hashes[row], words.len());
            words[word] & bits == bits
        }))
    }))
}

fn place(hash: u64, word_count: usize) -> (usize, u64) {
    let bits = (0..4).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
    ((((hash >> 32) * word_count as u64) >> 32) as usize, bits)
}

fn hashes(array: &ArrayRef) -> Result<Vec<u64>> {
    let mut hashes = Vec::with_capacity(array.len());
    match Lanes::of(array) {
        Lanes::Narrow(values) => hashes.extend(values.iter().map(|&value| mix(value as u64))),
        Lanes::Wide(values) => hashes.extend(values.iter().map(|&value| mix(value as u64))),
        Lanes::Other(_) => each_bytes(array, |_, value| hashes.push(XxHash3_64::oneshot(value)))?,
        Lanes::Real(_) => return Err(mistyped()),
    }
    Ok(hashes)
}

/// Two rounds of folded multiplication, so that keys which count up spread evenly.
fn mix(value: u64) -> u64 {
    let fold = |value: u64| {
        let product = value as u128 * 0x9E37_79B9_7F4A_7C15;
        product as u64 ^ (product >> 64) as u64
    };
    fold(fold(value))
}
