//! Walks the pages of a leaf outside any list, and finds where the selected rows' values lie.
//!
//! arrow-rs alternates between skipping and reading, at a cost for each change, or else decodes
//! all and filters. Picking values straight out of a page costs only what is kept, and a page with
//! no selected row is not even decompressed.

use arrow_buffer::BooleanBuffer;
use bytes::Bytes;
use parquet::basic::{Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use super::hybrid::{self, Positions, truncated};

/// Whether the pages of such a leaf have one level for each row, and values of whole bytes.
pub fn can_pick(leaf: &ColumnDescriptor) -> bool {
    leaf.max_rep_level() == 0 && leaf.max_def_level() < 256 && leaf.physical_type() != Type::BOOLEAN
}

pub struct Picker {
    pages: Box<dyn PageReader>,
    /// Over the rows that `pages` has yet to give.
    selection: BooleanBuffer,
    pub max_level: u8,
}

pub enum Picked {
    /// Plainly encoded values, and their number.
    Dictionary(Bytes, usize),
    Rows(Rows),
}

/// The selected rows of one page.
pub struct Rows {
    pub count: usize,
    /// The definition level of each; `None` if they all have a value.
    pub levels: Option<Vec<u8>>,
    pub values: Values,
}

/// The values of the rows that have one.
pub enum Values {
    /// Plainly encoded values, and where ours are among them.
    Plain(Bytes, Positions),
    /// Positions in the dictionary.
    Coded(Vec<u32>),
}

impl Picker {
    pub fn new(
        pages: Box<dyn PageReader>,
        leaf: &ColumnDescriptor,
        selection: BooleanBuffer,
    ) -> Self {
        Self { pages, selection, max_level: leaf.max_def_level() as u8 }
    }

    pub fn next_page(&mut self) -> Result<Option<Picked>> {
        while !self.selection.is_empty() {
            let Some(upcoming) = self.pages.peek_next_page()? else { break };
            if upcoming.is_dict {
                let page = self.pages.get_next_page()?.ok_or_else(truncated)?;
                return Ok(Some(Picked::Dictionary(
                    page.buffer().clone(),
                    page.num_values() as usize,
                )));
            }
            let remaining = self.selection.len();
            let row_count = upcoming.num_levels.or(upcoming.num_rows).unwrap_or(0).min(remaining);
            let rows = set_positions(&self.selection.slice(0, row_count));
            self.selection = self.selection.slice(row_count, remaining - row_count);
            if rows.len() == 0 {
                self.pages.skip_next_page()?;
            } else {
                let page = self.pages.get_next_page()?.ok_or_else(truncated)?;
                return self.pick(&page, rows).map(|rows| Some(Picked::Rows(rows)));
            }
        }
        Ok(None)
    }

    fn pick(&self, page: &Page, rows: Positions) -> Result<Rows> {
        let count = rows.len();
        let (all_levels, values) = self.split(page, rows.end())?;
        let max_level = self.max_level as u32;
        let (levels, positions) = match (all_levels, rows) {
            (None, rows) => (None, rows),
            (Some(all), Positions::First(_)) => (
                Some(all.iter().map(|&level| level as u8).collect()),
                Positions::First(all.iter().filter(|&&level| level == max_level).count()),
            ),
            (Some(all), Positions::Listed(rows)) => (
                Some(rows.iter().map(|&row| all[row as usize] as u8).collect()),
                Positions::Listed(value_positions(&all, max_level, &rows)),
            ),
        };
        let values = match page.encoding() {
            _ if positions.len() == 0 => Values::Coded(Vec::new()),
            Encoding::PLAIN => Values::Plain(values, positions),
            Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY => {
                let (&bit_width, runs) = values.split_first().ok_or_else(truncated)?;
                Values::Coded(hybrid::pick(runs, bit_width, &positions)?)
            }
            other => return Err(ParquetError::General(format!("unexpected {other} page"))),
        };
        Ok(Rows { count, levels, values })
    }

    /// The levels of a page's first `count` rows, unless all have values; and its encoded values.
    fn split(&self, page: &Page, count: usize) -> Result<(Option<Vec<u32>>, Bytes)> {
        let width = (u8::BITS - self.max_level.leading_zeros()) as usize;
        let (start, length, has_runs) = match page {
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                (*rep_levels_byte_len as usize, *def_levels_byte_len as usize, true)
            }
            _ if width == 0 => (0, 0, true),
            Page::DataPage { def_level_encoding: Encoding::RLE, buf, .. } => {
                (4, u32::from_le_bytes(*buf.first_chunk().ok_or_else(truncated)?) as usize, true)
            }
            _ => (0, (page.num_values() as usize * width).div_ceil(8), false),
        };
        let data = page.buffer().get(start..start + length).ok_or_else(truncated)?;
        let levels = if !has_runs {
            // The earliest writers packed levels from the high bit down.
            let bit = |at: usize| (data[at / 8] >> (7 - at % 8)) as u32 & 1;
            let level =
                |row| (row * width..(row + 1) * width).fold(0, |bits, at| bits << 1 | bit(at));
            Some((0..count).map(level).collect())
        } else if width == 0 || hybrid::is_constant(data, count, self.max_level) {
            None
        } else {
            Some(hybrid::pick(data, width as u8, &Positions::First(count))?)
        };
        Ok((levels, page.buffer().slice(start + length..)))
    }
}

fn set_positions(bits: &BooleanBuffer) -> Positions {
    let count = bits.count_set_bits();
    if count == bits.len() {
        return Positions::First(count);
    }
    let mut positions = Vec::with_capacity(count);
    for (index, mut word) in bits.bit_chunks().iter_padded().enumerate() {
        // A loop whose length is known beforehand needs no check of the vector's capacity.
        positions.extend((0..word.count_ones()).map(|_| {
            let bit = word.trailing_zeros();
            word &= word - 1;
            index as u32 * 64 + bit
        }));
    }
    Positions::Listed(positions)
}

/// Nulls take no place among a page's values.
fn value_positions(levels: &[u32], max_level: u32, rows: &[u32]) -> Vec<u32> {
    let (mut values_before, mut next_row) = (0, 0);
    let present = rows.iter().filter(|&&row| levels[row as usize] == max_level);
    let position_of = |&row: &u32| {
        let passed = &levels[std::mem::replace(&mut next_row, row as usize)..row as usize];
        values_before += passed.iter().map(|&level| (level == max_level) as u32).sum::<u32>();
        values_before
    };
    present.map(position_of).collect()
}
