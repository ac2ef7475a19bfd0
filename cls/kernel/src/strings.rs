//! Builds a top-level column of strings or binary values straight from its pages.
//!
//! Most of the time of a plain decoder goes to one `memcpy` call for each short value. Here a
//! short value is one fixed-size move, and a filter can be given dictionary codes in place of values.

use std::sync::Arc;

use arrow_array::types::{ByteArrayType, GenericBinaryType, GenericStringType};
use arrow_array::{ArrayRef, DictionaryArray, GenericByteArray, UInt32Array};
use arrow_buffer::{ArrowNativeType, NullBuffer, NullBufferBuilder, OffsetBuffer};
use arrow_schema::DataType;
use bytes::Bytes;

use crate::hybrid::truncated;
use crate::picks::{Picked, Picker, Rows, Values};
use crate::values::{Dictionary, Span, spans};
use crate::{Error, Result};

/// Values up to this long are copied as a block of this size, and the surplus overwritten.
const BLOCK: usize = 64;
/// A dictionary is tested once for each batch, which pays only while it is much smaller.
const MIN_ROWS_PER_WORD: usize = 4;

pub fn can_build(target: &DataType) -> bool {
    matches!(
        target,
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary
    )
}

pub struct StringReader {
    picker: Picker,
    target: DataType,
    /// The consumer also takes dictionary arrays.
    takes_codes: bool,
    dictionary: Dictionary,
    words: Option<ArrayRef>,
    /// What the last batch left of its last page.
    rest: Option<Piece>,
}

/// Some rows of one page, with a slot for each, null or not.
struct Piece {
    slots: Slots,
    valid: Option<NullBuffer>,
}

enum Slots {
    Plain(Bytes, Vec<Span>),
    Coded(Vec<u32>),
}

impl StringReader {
    pub fn new(picker: Picker, target: DataType, takes_codes: bool) -> Self {
        Self {
            picker,
            target,
            takes_codes,
            dictionary: Dictionary::default(),
            words: None,
            rest: None,
        }
    }

    /// The next `rows` values, or fewer where the pages end.
    pub fn read(&mut self, rows: usize) -> Result<ArrayRef> {
        let (mut pieces, mut valid) = (Vec::new(), NullBufferBuilder::new(rows));
        while valid.len() < rows {
            let Some(mut piece) = self.next_piece()? else { break };
            self.rest = piece.split_off(rows - valid.len());
            match &piece.valid {
                Some(nulls) => valid.append_buffer(nulls),
                None => valid.append_n_non_nulls(piece.len()),
            }
            pieces.push(piece);
        }
        let nulls = valid.finish();
        if let Some(coded) = self.as_codes(&pieces, &nulls, rows)? {
            return Ok(coded);
        }
        let resolved = pieces.into_iter().map(|piece| self.resolve(piece));
        build(&self.target, &resolved.collect::<Result<Vec<_>>>()?, nulls)
    }

    fn next_piece(&mut self) -> Result<Option<Piece>> {
        if let Some(rest) = self.rest.take() {
            return Ok(Some(rest));
        }
        while let Some(picked) = self.picker.next_page()? {
            match picked {
                Picked::Dictionary(data, count) => {
                    // The padding lets the last words be copied as blocks too.
                    let padded = [&data[..], &[0; BLOCK]].concat();
                    (self.dictionary, self.words) =
                        (Dictionary::new(padded.into(), None, count)?, None);
                }
                Picked::Rows(rows) => return Piece::of(rows).map(Some),
            }
        }
        Ok(None)
    }

    fn as_codes(
        &mut self,
        pieces: &[Piece],
        nulls: &Option<NullBuffer>,
        rows: usize,
    ) -> Result<Option<ArrayRef>> {
        let Dictionary { data, spans, .. } = &self.dictionary;
        if !self.takes_codes || spans.is_empty() || spans.len() * MIN_ROWS_PER_WORD > rows {
            return Ok(None);
        }
        let mut codes = Vec::with_capacity(rows);
        for piece in pieces {
            let Slots::Coded(more) = &piece.slots else { return Ok(None) };
            codes.extend_from_slice(more);
        }
        let words = match &self.words {
            Some(words) => words.clone(),
            None => self
                .words
                .insert(build(&self.target, &[(data.clone(), spans.clone())], None)?)
                .clone(),
        };
        Ok(Some(Arc::new(DictionaryArray::try_new(
            UInt32Array::try_new(codes.into(), nulls.clone())?,
            words,
        )?)))
    }

    fn resolve(&self, piece: Piece) -> Result<(Bytes, Vec<Span>)> {
        let codes = match piece.slots {
            Slots::Plain(data, spans) => return Ok((data, spans)),
            Slots::Coded(codes) => codes,
        };
        let words = &self.dictionary.spans;
        let has_values = piece.valid.as_ref().is_none_or(|valid| valid.null_count() < valid.len());
        if has_values && codes.iter().fold(0, |last, &code| last.max(code)) as usize >= words.len()
        {
            return Err(truncated().into());
        }
        let spans = match &piece.valid {
            None => codes.iter().map(|&code| words[code as usize]).collect(),
            Some(valid) => {
                let span =
                    |(&code, valid)| if valid { words[code as usize] } else { Span::default() };
                codes.iter().zip(valid).map(span).collect()
            }
        };
        Ok((self.dictionary.data.clone(), spans))
    }
}

impl Piece {
    fn of(rows: Rows) -> Result<Self> {
        let valid = rows.levels.map(|levels| levels.iter().map(|&level| level > 0).collect());
        let slots = match rows.values {
            Values::Coded(codes) => Slots::Coded(spaced(codes, &valid)),
            Values::Plain(data, positions) => {
                let found = spans(&data, positions.into_iter())?;
                Slots::Plain(data, spaced(found, &valid))
            }
        };
        Ok(Self { slots, valid })
    }

    fn len(&self) -> usize {
        match &self.slots {
            Slots::Plain(_, spans) => spans.len(),
            Slots::Coded(codes) => codes.len(),
        }
    }

    /// Keep `rows`, and return any others.
    fn split_off(&mut self, rows: usize) -> Option<Self> {
        let surplus = self.len().checked_sub(rows).filter(|&surplus| surplus > 0)?;
        let slots = match &mut self.slots {
            Slots::Plain(data, spans) => Slots::Plain(data.clone(), spans.split_off(rows)),
            Slots::Coded(codes) => Slots::Coded(codes.split_off(rows)),
        };
        let valid = self.valid.as_ref().map(|valid| valid.slice(rows, surplus));
        self.valid = self.valid.as_ref().map(|valid| valid.slice(0, rows));
        Some(Self { slots, valid })
    }
}

/// `values` with a default in the place of each null.
fn spaced<T: Copy + Default>(values: Vec<T>, valid: &Option<NullBuffer>) -> Vec<T> {
    let Some(valid) = valid else { return values };
    let mut slots = vec![T::default(); valid.len()];
    valid.valid_indices().zip(values).for_each(|(row, value)| slots[row] = value);
    slots
}

fn build(
    target: &DataType,
    pieces: &[(Bytes, Vec<Span>)],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    match target {
        DataType::Utf8 => build_as::<GenericStringType<i32>>(pieces, nulls),
        DataType::LargeUtf8 => build_as::<GenericStringType<i64>>(pieces, nulls),
        DataType::Binary => build_as::<GenericBinaryType<i32>>(pieces, nulls),
        _ => build_as::<GenericBinaryType<i64>>(pieces, nulls),
    }
}

fn build_as<T: ByteArrayType>(
    pieces: &[(Bytes, Vec<Span>)],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let lengths = |spans: &[Span]| spans.iter().map(|span| span.length as usize).sum::<usize>();
    let total: usize = pieces.iter().map(|(_, spans)| lengths(spans)).sum();
    T::Offset::from_usize(total).ok_or(Error::TooLarge("a batch of strings"))?;
    let mut values = vec![0u8; total + BLOCK];
    let mut offsets =
        Vec::with_capacity(pieces.iter().map(|(_, spans)| spans.len()).sum::<usize>() + 1);
    offsets.push(T::Offset::usize_as(0));
    for (data, spans) in pieces {
        match spans.iter().fold(0, |longest, span| longest.max(span.length)) {
            ..=16 => append::<16, _>(data, spans, &mut values, &mut offsets),
            _ => append::<BLOCK, _>(data, spans, &mut values, &mut offsets),
        }
    }
    values.truncate(total);
    let offsets = OffsetBuffer::new(offsets.into());
    Ok(Arc::new(GenericByteArray::<T>::try_new(offsets, values.into(), nulls)?))
}

fn append<const SIZE: usize, O: ArrowNativeType>(
    data: &[u8],
    spans: &[Span],
    values: &mut [u8],
    offsets: &mut Vec<O>,
) {
    let mut end = offsets[offsets.len() - 1].as_usize();
    offsets.extend(spans.iter().map(move |span| {
        let (value, length) = (&data[span.start as usize..], span.length as usize);
        match value.first_chunk::<SIZE>() {
            Some(block) if length <= SIZE => values[end..end + SIZE].copy_from_slice(block),
            _ => copy_exactly(&mut values[end..end + length], &value[..length]),
        }
        end += length;
        O::usize_as(end)
    }));
}

/// Out of line, or the compiler merges both kinds of copy into one call of `memcpy`.
#[inline(never)]
fn copy_exactly(destination: &mut [u8], value: &[u8]) {
    destination.copy_from_slice(value);
}
