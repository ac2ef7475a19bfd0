//! Thins a chunk's pages to the selected rows before arrow-rs decodes them. What comes out is
//! ordinary plain pages, so every type conversion, and the assembly of structs, remains arrow-rs's.

use parquet::basic::{Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::Result;
use parquet::schema::types::ColumnDescriptor;

use super::hybrid::push_run;
use super::picks::{Picked, Picker, Rows, Values};
use super::values::{Dictionary, Width, copy_plain};

pub struct ThinPages {
    picker: Picker,
    width: Width,
    dictionary: Dictionary,
    peeked: Option<Page>,
}

impl ThinPages {
    pub fn new(picker: Picker, leaf: &ColumnDescriptor) -> Self {
        let width = match leaf.physical_type() {
            Type::INT32 | Type::FLOAT => Some(4),
            Type::INT64 | Type::DOUBLE => Some(8),
            Type::INT96 => Some(12),
            Type::FIXED_LEN_BYTE_ARRAY => Some(leaf.type_length().max(0) as usize),
            Type::BYTE_ARRAY | Type::BOOLEAN => None,
        };
        Self { picker, width, dictionary: Dictionary::default(), peeked: None }
    }

    fn next_thin_page(&mut self) -> Result<Option<Page>> {
        while let Some(picked) = self.picker.next_page()? {
            match picked {
                Picked::Dictionary(data, count) => {
                    self.dictionary = Dictionary::new(data, self.width, count)?
                }
                Picked::Rows(rows) => return self.page_of(rows).map(Some),
            }
        }
        Ok(None)
    }

    fn page_of(&self, rows: Rows) -> Result<Page> {
        let mut out = Vec::new();
        if self.picker.max_level > 0 {
            out.extend([0; 4]);
            match &rows.levels {
                Some(levels) => {
                    levels.chunk_by(u8::eq).for_each(|run| push_run(&mut out, run[0], run.len()))
                }
                None => push_run(&mut out, self.picker.max_level, rows.count),
            }
            let length = out.len() as u32 - 4;
            out[..4].copy_from_slice(&length.to_le_bytes());
        }
        match rows.values {
            Values::Plain(data, positions) => copy_plain(&data, self.width, positions, &mut out)?,
            Values::Coded(codes) => self.dictionary.copy(&codes, &mut out)?,
        }
        Ok(Page::DataPage {
            buf: out.into(),
            num_values: rows.count as u32,
            encoding: Encoding::PLAIN,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })
    }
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
