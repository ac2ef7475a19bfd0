//! The sequences of flushed deletes, which keep a replayed insert from undoing them. A grave holds a
//! hash and not the key, since the key may be what had to be erased.

use std::cmp::Reverse;

pub const GRAVE_BYTES: usize = 32;
const KEPT_MILLIS: u64 = 7 * 24 * 3600 * 1000;
/// Half of an object. Past it, the oldest go early.
const MOST_GRAVES: usize = crate::MAX_OBJECT_BYTES / 2 / GRAVE_BYTES;

#[derive(Clone, Copy)]
pub struct Grave {
    pub hash: u128,
    pub sequence: i64,
    pub written_millis: u64,
}

impl Grave {
    pub fn hash_of(key: &[u8]) -> u128 {
        twox_hash::XxHash3_128::oneshot(key)
    }

    pub fn decode(bytes: &[u8; GRAVE_BYTES]) -> Self {
        Self {
            hash: u128::from_le_bytes(std::array::from_fn(|at| bytes[at])),
            sequence: i64::from_le_bytes(std::array::from_fn(|at| bytes[16 + at])),
            written_millis: u64::from_le_bytes(std::array::from_fn(|at| bytes[24 + at])),
        }
    }
}

/// The stored form of the graves that are still worth keeping, with one for each key.
pub fn encode(mut graves: Vec<Grave>, now_millis: u64) -> Vec<u8> {
    graves.retain(|grave| now_millis.saturating_sub(grave.written_millis) <= KEPT_MILLIS);
    graves.sort_by_key(|grave| (grave.hash, Reverse((grave.sequence, grave.written_millis))));
    graves.dedup_by_key(|grave| grave.hash);
    if graves.len() > MOST_GRAVES {
        graves.select_nth_unstable_by_key(MOST_GRAVES, |grave| Reverse(grave.written_millis));
        graves.truncate(MOST_GRAVES);
        graves.sort_unstable_by_key(|grave| grave.hash);
    }
    let mut bytes = Vec::with_capacity(graves.len() * GRAVE_BYTES);
    for grave in graves {
        bytes.extend(grave.hash.to_le_bytes());
        bytes.extend(grave.sequence.to_le_bytes());
        bytes.extend(grave.written_millis.to_le_bytes());
    }
    bytes
}
