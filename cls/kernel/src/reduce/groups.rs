//! Numbers the groups of rows, in the order in which they first appear.
//!
//! Floats are grouped by their bits. That may split a group, which whoever merges mends.

use ahash::AHashMap;
use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_select::{concat::concat, take::take};

use crate::Result;
use crate::conform::without_codes;
use crate::lanes::{Lanes, each_bytes};

/// The code of a null. Those of values count from 1.
const NULL: u32 = 0;
const RECENT_SLOTS: usize = 256;

pub struct Groups {
    /// For each column that is grouped by: its values' codes, and the codes of those paired with the earlier columns'.
    coders: Vec<(Coder, Coder)>,
    /// For each key column, the keys of the groups, in pieces.
    keys: Vec<Vec<ArrayRef>>,
    pub count: usize,
    pub key_bytes: usize,
}

impl Groups {
    /// Rows are told apart by `by_count` columns, and each group keeps `key_count` values.
    pub fn new(by_count: usize, key_count: usize) -> Self {
        let coders = (0..by_count).map(|_| Default::default()).collect();
        let count = (key_count == 0).into();
        Self { coders, keys: vec![Vec::new(); key_count], count, key_bytes: 0 }
    }

    /// The group of each row. A new group takes its `keys` from its first row.
    pub fn assign(&mut self, by: &[ArrayRef], keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let mut groups = vec![0; rows];
        for ((values, pairs), column) in self.coders.iter_mut().zip(by) {
            for (group, code) in groups.iter_mut().zip(values.codes(column)?) {
                *group = pairs.word((*group as u64) << 32 | code as u64) - 1;
            }
        }
        let mut founders = Vec::new();
        if self.coders.last().is_some_and(|(_, pairs)| pairs.count as usize > self.count) {
            for (row, &group) in groups.iter().enumerate() {
                if group as usize == self.count {
                    founders.push(row as u32);
                    self.count += 1;
                }
            }
            let founders = UInt32Array::from(founders);
            for (pieces, column) in self.keys.iter_mut().zip(keys) {
                let piece = without_codes(take(column, &founders, None)?)?;
                self.key_bytes += piece.get_buffer_memory_size();
                pieces.push(piece);
            }
        }
        Ok(groups)
    }

    pub fn into_keys(self) -> Result<Vec<ArrayRef>> {
        let whole =
            |pieces: &Vec<ArrayRef>| concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        Ok(self.keys.iter().map(whole).collect::<std::result::Result<_, _>>()?)
    }
}

/// Gives each distinct value the next code.
struct Coder {
    count: u32,
    /// Most queries have few groups, and these spare them the hash table.
    recent: Box<[(u64, u32); RECENT_SLOTS]>,
    words: AHashMap<u64, u32>,
    strings: AHashMap<Box<[u8]>, u32>,
}

impl Default for Coder {
    fn default() -> Self {
        let recent = Box::new([(0, NULL); RECENT_SLOTS]);
        Self { count: 0, recent, words: AHashMap::new(), strings: AHashMap::new() }
    }
}

impl Coder {
    fn codes(&mut self, array: &ArrayRef) -> Result<Vec<u32>> {
        let mut codes = Vec::with_capacity(array.len());
        if let Some(coded) = array.as_dictionary_opt::<UInt32Type>() {
            let of_words = self.codes(coded.values())?;
            codes.extend(coded.keys().values().iter().map(|&word| of_words[word as usize]));
        } else {
            match Lanes::of(array) {
                Lanes::Narrow(values) => codes.extend(values.iter().map(|&v| self.word(v as u64))),
                Lanes::Real(values) => codes.extend(values.iter().map(|v| self.word(v.to_bits()))),
                Lanes::Wide(values) => codes.extend(values.iter().map(|&v| self.wide(v))),
                Lanes::Other(_) => each_bytes(array, |_, value| codes.push(self.bytes(value)))?,
            }
        }
        if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
            (!nulls.inner()).set_indices().for_each(|row| codes[row] = NULL);
        }
        Ok(codes)
    }

    #[inline]
    fn word(&mut self, word: u64) -> u32 {
        let slot = (word.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as usize;
        match self.recent[slot] {
            (known, code) if known == word && code != NULL => code,
            _ => self.look_up(word, slot),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, word: u64, slot: usize) -> u32 {
        let code = *self.words.entry(word).or_insert(self.count + 1);
        self.count = self.count.max(code);
        self.recent[slot] = (word, code);
        code
    }

    fn wide(&mut self, value: i128) -> u32 {
        match i64::try_from(value) {
            Ok(narrow) => self.word(narrow as u64),
            Err(_) => self.bytes(&value.to_le_bytes()),
        }
    }

    fn bytes(&mut self, value: &[u8]) -> u32 {
        if value.len() < 8 {
            // The leading 1 keeps values of different lengths apart.
            return self.word(value.iter().fold(1, |word, &byte| word << 8 | byte as u64));
        }
        self.strings.get(value).copied().unwrap_or_else(|| {
            self.count += 1;
            self.strings.insert(value.into(), self.count);
            self.count
        })
    }
}
