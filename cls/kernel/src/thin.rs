//! Thins a column chunk's pages to the selected rows before arrow-rs decodes them.
//!
//! arrow-rs alternates between skipping and reading, at a cost for each change, or else decodes
//! all and filters. Picking values straight out of a page costs only what is kept. What comes out
//! is ordinary plain pages, so every type conversion remains arrow-rs's.

use arrow_buffer::BooleanBuffer;
use parquet::basic::{Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use crate::hybrid::{self, truncated};
use crate::values::{Dictionary, Width, copy_plain};

/// Whether the pages of such a leaf have one level for each row, and values of whole bytes.
pub fn can_thin(leaf: &ColumnDescriptor) -> bool {
    leaf.max_rep_level() == 0 && leaf.max_def_level() < 256 && leaf.physical_type() != Type::BOOLEAN
}

pub struct ThinPages {
    pages: Box<dyn PageReader>,
    /// Over the rows that `pages` has yet to give.
    selection: BooleanBuffer,
    width: Width,
    max_level: u8,
    dictionary: Option<Dictionary>,
    peeked: Option<Page>,
}

/// The sections of a data page.
struct Sections<'a> {
    levels: &'a [u8],
    /// Levels are packed from the high bit down with no runs, as the earliest writers had them.
    legacy_levels: bool,
    values: &'a [u8],
}

impl ThinPages {
    pub fn new(
        pages: Box<dyn PageReader>,
        leaf: &ColumnDescriptor,
        selection: BooleanBuffer,
    ) -> Self {
        let width = match leaf.physical_type() {
            Type::INT32 | Type::FLOAT => Some(4),
            Type::INT64 | Type::DOUBLE => Some(8),
            Type::INT96 => Some(12),
            Type::FIXED_LEN_BYTE_ARRAY => Some(leaf.type_length().max(0) as usize),
            Type::BYTE_ARRAY | Type::BOOLEAN => None,
        };
        let max_level = leaf.max_def_level() as u8;
        Self { pages, selection, width, max_level, dictionary: None, peeked: None }
    }

    fn next_thin_page(&mut self) -> Result<Option<Page>> {
        while !self.selection.is_empty() {
            let Some(upcoming) = self.pages.peek_next_page()? else { break };
            if upcoming.is_dict {
                let page = self.pages.get_next_page()?.ok_or_else(truncated)?;
                let count = page.num_values() as usize;
                self.dictionary = Some(Dictionary::new(page.buffer().clone(), self.width, count)?);
                continue;
            }
            let remaining = self.selection.len();
            let row_count = upcoming.num_levels.or(upcoming.num_rows).unwrap_or(0).min(remaining);
            let here = self.selection.slice(0, row_count);
            self.selection = self.selection.slice(row_count, remaining - row_count);
            let mut rows = Vec::with_capacity(here.count_set_bits());
            rows.extend(here.set_indices_u32());
            if rows.is_empty() {
                self.pages.skip_next_page()?;
            } else {
                let page = self.pages.get_next_page()?.ok_or_else(truncated)?;
                return self.thin(&page, rows).map(Some);
            }
        }
        Ok(None)
    }

    fn thin(&self, page: &Page, rows: Vec<u32>) -> Result<Page> {
        let sections = self.sections(page)?;
        let num_values = rows.len() as u32;
        let mut out = Vec::new();
        let positions = self.thin_levels(&sections, rows, &mut out)?;
        match (page.encoding(), &self.dictionary) {
            _ if positions.is_empty() => {}
            (Encoding::PLAIN, _) => copy_plain(sections.values, self.width, &positions, &mut out)?,
            (Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY, Some(dictionary)) => {
                let (&bit_width, runs) = sections.values.split_first().ok_or_else(truncated)?;
                let mut indices = Vec::with_capacity(positions.len());
                hybrid::pick(runs, bit_width, &positions, &mut indices)?;
                dictionary.copy(&indices, &mut out)?;
            }
            (other, _) => return Err(ParquetError::General(format!("unexpected {other} page"))),
        }
        Ok(Page::DataPage {
            buf: out.into(),
            num_values,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })
    }

    fn level_bits(&self) -> usize {
        (u8::BITS - self.max_level.leading_zeros()) as usize
    }

    fn sections<'a>(&self, page: &'a Page) -> Result<Sections<'a>> {
        let (start, length, legacy_levels) = match page {
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                (*rep_levels_byte_len as usize, *def_levels_byte_len as usize, false)
            }
            _ if self.max_level == 0 => (0, 0, false),
            Page::DataPage { def_level_encoding: Encoding::RLE, buf, .. } => {
                let length = buf.first_chunk().ok_or_else(truncated)?;
                (4, u32::from_le_bytes(*length) as usize, false)
            }
            _ => (0, (page.num_values() as usize * self.level_bits()).div_ceil(8), true),
        };
        let (head, values) =
            page.buffer().split_at_checked(start + length).ok_or_else(truncated)?;
        Ok(Sections { levels: &head[start..], legacy_levels, values })
    }

    /// Write the levels of `rows` to `out`, and return where their values lie among the page's.
    fn thin_levels(
        &self,
        sections: &Sections,
        rows: Vec<u32>,
        out: &mut Vec<u8>,
    ) -> Result<Vec<u32>> {
        if self.max_level == 0 {
            return Ok(rows);
        }
        let needed = rows.last().map_or(0, |&last| last as usize + 1);
        out.extend([0; 4]);
        let positions = if !sections.legacy_levels
            && hybrid::is_constant(sections.levels, needed, self.max_level)
        {
            hybrid::push_run(out, self.max_level, rows.len());
            rows
        } else {
            let levels = self.first_levels(sections, needed)?;
            for run in rows.chunk_by(|&a, &b| levels[a as usize] == levels[b as usize]) {
                hybrid::push_run(out, levels[run[0] as usize] as u8, run.len());
            }
            value_positions(&levels, self.max_level as u32, &rows)
        };
        let length = out.len() as u32 - 4;
        out[..4].copy_from_slice(&length.to_le_bytes());
        Ok(positions)
    }

    fn first_levels(&self, sections: &Sections, count: usize) -> Result<Vec<u32>> {
        let (data, width) = (sections.levels, self.level_bits());
        if sections.legacy_levels {
            let bit = |at: usize| (data[at / 8] >> (7 - at % 8)) as u32 & 1;
            let level =
                |row| (row * width..(row + 1) * width).fold(0, |bits, at| bits << 1 | bit(at));
            return Ok((0..count).map(level).collect());
        }
        let mut levels = Vec::with_capacity(count);
        hybrid::pick(data, width as u8, &(0..count as u32).collect::<Vec<_>>(), &mut levels)?;
        Ok(levels)
    }
}

/// Nulls take no place among a page's values.
fn value_positions(levels: &[u32], max_level: u32, rows: &[u32]) -> Vec<u32> {
    let mut positions = Vec::with_capacity(rows.len());
    let (mut counted, mut values_before) = (0, 0);
    for row in rows.iter().map(|&row| row as usize).filter(|&row| levels[row] == max_level) {
        values_before += levels[counted..row].iter().filter(|&&level| level == max_level).count();
        counted = row;
        positions.push(values_before as u32);
    }
    positions
}

impl PageReader for ThinPages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        self.peeked.take().map_or_else(|| self.next_thin_page(), |page| Ok(Some(page)))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.peeked = self.get_next_page()?;
        let rows = self.peeked.as_ref().map(|page| page.num_values() as usize);
        Ok(rows.map(|_| PageMetadata { num_rows: rows, num_levels: rows, is_dict: false }))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page().map(drop)
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        Ok(true)
    }
}

impl Iterator for ThinPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
