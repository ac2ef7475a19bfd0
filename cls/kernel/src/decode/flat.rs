//! What the readers of top-level columns share: picked pages, cut to the rows of one batch.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::{BooleanBuffer, NullBuffer, NullBufferBuilder};
use bytes::Bytes;

use super::picks::{Picked, Picker, Values};
use crate::{Error, Result};

/// A page's selected rows.
pub struct Page<S> {
    /// A slot for each row, null or not. `None` if all are null.
    pub slots: Option<S>,
    valid: Option<NullBuffer>,
    row_count: usize,
}

/// Some rows of one page.
pub type Piece<S> = (Arc<Page<S>>, Range<usize>);

pub struct FlatPages<S> {
    picker: Picker,
    /// Plainly encoded values, and their number.
    pub dictionary: Option<(Bytes, usize)>,
    /// What the last batch left of its last page.
    rest: Option<Piece<S>>,
}

impl<S> FlatPages<S> {
    pub fn new(picker: Picker) -> Self {
        Self { picker, dictionary: None, rest: None }
    }

    /// The next `rows` rows and their nulls. `slots_of` is given a page's values and its nulls.
    pub fn read(
        &mut self,
        rows: usize,
        slots_of: impl Fn(Values, &Option<NullBuffer>) -> Result<S>,
    ) -> Result<(Vec<Piece<S>>, Option<NullBuffer>)> {
        let (mut pieces, mut valid) = (Vec::new(), NullBufferBuilder::new(rows));
        while valid.len() < rows {
            let (page, left) = self.rest.take().map_or_else(|| self.next_page(&slots_of), Ok)?;
            let taken = left.start..left.end.min(left.start + rows - valid.len());
            self.rest = (taken.end < left.end).then(|| (page.clone(), taken.end..page.row_count));
            match &page.valid {
                Some(nulls) => valid.append_buffer(&nulls.slice(taken.start, taken.len())),
                None => valid.append_n_non_nulls(taken.len()),
            }
            pieces.push((page, taken));
        }
        Ok((pieces, valid.finish()))
    }

    fn next_page(
        &mut self,
        slots_of: &impl Fn(Values, &Option<NullBuffer>) -> Result<S>,
    ) -> Result<Piece<S>> {
        loop {
            let rows = match self.picker.next_page()?.ok_or_else(too_few_rows)? {
                Picked::Rows(rows) => rows,
                Picked::Dictionary(data, count) if self.dictionary.is_none() => {
                    self.dictionary = Some((data, count));
                    continue;
                }
                Picked::Dictionary(..) => {
                    return Err(Error::invalid("a chunk has two dictionaries"));
                }
            };
            let valid = rows.levels.map(|levels| {
                NullBuffer::new(BooleanBuffer::collect_bool(levels.len(), |row| levels[row] == 1))
            });
            let has_values = valid.as_ref().is_none_or(|valid| valid.null_count() < rows.count);
            let slots = has_values.then(|| slots_of(rows.values, &valid)).transpose()?;
            return Ok((Arc::new(Page { slots, valid, row_count: rows.count }), 0..rows.count));
        }
    }
}

/// `values` with a `filler` in the place of each null.
pub fn spaced<T: Copy>(mut values: Vec<T>, valid: &Option<NullBuffer>, filler: T) -> Vec<T> {
    let Some(valid) = valid else { return values };
    values.push(filler);
    let (last, mut next) = (values.len() - 1, 0);
    // With no branch, since nulls often fall at random.
    let slot = |is_valid: bool| {
        let value = values[if is_valid { next } else { last }];
        next += is_valid as usize;
        value
    };
    valid.iter().map(slot).collect()
}

pub fn too_few_rows() -> Error {
    Error::invalid("a column chunk holds fewer rows than its row group")
}
