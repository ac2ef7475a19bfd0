//! What part of an expression gives for a batch.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, BooleanArray};
use arrow_buffer::{BooleanBuffer, NullBuffer};

use crate::conform::without_codes;
use crate::lanes::mistyped;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Value {
    pub array: ArrayRef,
    /// The rows whose value did not fit its type. `array` holds anything there.
    pub failed: Option<BooleanBuffer>,
}

impl From<ArrayRef> for Value {
    fn from(array: ArrayRef) -> Self {
        Self { array, failed: None }
    }
}

impl Value {
    pub fn boolean(bits: BooleanBuffer, nulls: Option<NullBuffer>) -> Self {
        Self { array: Arc::new(BooleanArray::new(bits, nulls)), failed: None }
    }

    pub fn checked(self) -> Result<ArrayRef> {
        match self.failed {
            Some(failed) if failed.count_set_bits() > 0 => Err(Error::Overflow),
            _ => Ok(self.array),
        }
    }

    pub fn plain(&self) -> Result<ArrayRef> {
        without_codes(self.array.clone())
    }

    /// This value, failed in these rows too.
    pub fn failing<'a>(mut self, others: impl IntoIterator<Item = &'a BooleanBuffer>) -> Self {
        for rows in others {
            self.failed = Some(self.failed.map_or_else(|| rows.clone(), |failed| &failed | rows));
        }
        self
    }

    /// The rows that are not null.
    pub fn valid_rows(&self) -> BooleanBuffer {
        let nulls = self.array.logical_nulls();
        nulls.map_or_else(|| BooleanBuffer::new_set(self.array.len()), NullBuffer::into_inner)
    }

    /// The rows in which a boolean is known to be `wanted`.
    pub fn rows_that_are(&self, wanted: bool) -> Result<BooleanBuffer> {
        let array = self.array.as_boolean_opt().ok_or_else(mistyped)?;
        let mut rows = if wanted { array.values().clone() } else { !array.values() };
        if let Some(nulls) = array.nulls() {
            rows = &rows & nulls.inner();
        }
        Ok(self.failed.iter().fold(rows, |rows, failed| &rows & &!failed))
    }

    /// The words of a dictionary array.
    pub fn words(&self) -> Option<&ArrayRef> {
        let coded = self.array.as_dictionary_opt::<UInt32Type>();
        coded.map(|coded| coded.values()).filter(|words| !words.is_empty())
    }

    /// For each row of a dictionary array, what `of_words` has for its word.
    pub fn with_words(&self, of_words: Self) -> Self {
        let coded = self.array.as_dictionary::<UInt32Type>();
        let codes = coded.keys().values();
        let by_row = |bits: &BooleanBuffer| {
            let bits: Vec<bool> = bits.iter().collect();
            BooleanBuffer::collect_bool(codes.len(), |row| bits[codes[row] as usize])
        };
        let value = match of_words.array.as_boolean_opt() {
            Some(answers) => {
                let nulls = answers.nulls().map(|nulls| by_row(nulls.inner()).into());
                let nulls = NullBuffer::union(nulls.as_ref(), coded.keys().nulls());
                Self::boolean(by_row(answers.values()), nulls)
            }
            None => Self { array: Arc::new(coded.with_values(of_words.array)), failed: None },
        };
        let failed = of_words.failed.map(|failed| &by_row(&failed) & &self.valid_rows());
        value.failing(failed.iter().chain(&self.failed))
    }
}
