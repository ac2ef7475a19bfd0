//! Builds a top-level column of strings or binary values straight from its pages.
//!
//! Most of the time of a plain decoder goes to one `memcpy` call for each short value. Here a
//! short value is one fixed-size move, and a filter can be given dictionary codes in place of values.

use std::sync::Arc;

use arrow_array::types::{ByteArrayType, GenericBinaryType, GenericStringType};
use arrow_array::{ArrayRef, DictionaryArray, GenericByteArray, UInt32Array};
use arrow_buffer::{ArrowNativeType, NullBuffer, OffsetBuffer};
use arrow_schema::DataType;
use bytes::Bytes;

use super::flat::{FlatPages, Piece, spaced};
use super::hybrid::{Positions, check_below, truncated};
use super::picks::{Picker, Values};
use super::values::{Span, spans};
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
    pages: FlatPages<Slots>,
    target: DataType,
    /// The consumer also takes dictionary arrays.
    takes_codes: bool,
    dictionary: Option<Strings>,
    words: Option<ArrayRef>,
}

enum Slots {
    Plain(Strings),
    /// Positions in the dictionary. That of a null is zero.
    Coded(Vec<u32>),
}

/// Values where they lie in a page.
struct Strings {
    data: Bytes,
    spans: Vec<Span>,
    longest: usize,
    /// If false, they still may be.
    is_ascii: bool,
}

/// Some values for an array.
enum Run<'a> {
    Plain(&'a Strings, &'a [Span]),
    Coded(&'a Strings, &'a [u32]),
    Nulls(usize),
}

impl StringReader {
    pub fn new(picker: Picker, target: DataType, takes_codes: bool) -> Self {
        Self { pages: FlatPages::new(picker), target, takes_codes, dictionary: None, words: None }
    }

    pub fn read(&mut self, rows: usize) -> Result<ArrayRef> {
        let (pieces, nulls) = self.pages.read(rows, slots_of)?;
        if let (None, Some((data, count))) = (&self.dictionary, &self.pages.dictionary) {
            // The padding lets the last words be copied as blocks too.
            let padded = [&data[..], &[0; BLOCK]].concat().into();
            let words = Strings::new(padded, spans(data, &Positions::First(*count))?);
            self.dictionary = Some(Strings { is_ascii: data.is_ascii(), ..words });
        }
        let runs = pieces.iter().map(|piece| Run::of(piece, &self.dictionary));
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        let words = self.dictionary.as_ref().filter(|words| !words.spans.is_empty());
        if let Some(words) = words
            && self.takes_codes
            && words.spans.len() * MIN_ROWS_PER_WORD <= rows
            && let Some(codes) = codes_of(&runs, rows)
        {
            if self.words.is_none() {
                self.words = Some(build(&self.target, &[Run::Plain(words, &words.spans)], None)?);
            }
            let (codes, words) = (UInt32Array::new(codes.into(), nulls), self.words.clone());
            return Ok(Arc::new(DictionaryArray::try_new(codes, words.expect("just built"))?));
        }
        // A null must not take up the space of the word that its slot points at.
        let resolved = nulls.as_ref().map(|nulls| resolve(&runs, nulls)).unwrap_or_default();
        for (run, spans) in runs.iter_mut().zip(&resolved) {
            if let Run::Coded(words, _) = *run {
                *run = Run::Plain(words, spans);
            }
        }
        build(&self.target, &runs, nulls)
    }
}

impl Strings {
    fn new(data: Bytes, spans: Vec<Span>) -> Self {
        let longest = spans.iter().fold(0, |longest, span| longest.max(span.length)) as usize;
        Self { data, spans, longest, is_ascii: false }
    }
}

impl<'a> Run<'a> {
    fn of((page, range): &'a Piece<Slots>, dictionary: &'a Option<Strings>) -> Result<Self> {
        Ok(match &page.slots {
            None => Self::Nulls(range.len()),
            Some(Slots::Plain(values)) => Self::Plain(values, &values.spans[range.clone()]),
            Some(Slots::Coded(codes)) => {
                let (words, codes) =
                    (dictionary.as_ref().ok_or_else(truncated)?, &codes[range.clone()]);
                check_below(words.spans.len(), codes)?;
                Self::Coded(words, codes)
            }
        })
    }

    fn len(&self) -> usize {
        match self {
            Self::Plain(_, spans) => spans.len(),
            Self::Coded(_, codes) => codes.len(),
            Self::Nulls(count) => *count,
        }
    }

    fn byte_count(&self) -> usize {
        match self {
            Self::Plain(_, spans) => spans.iter().map(|span| span.length as usize).sum(),
            Self::Coded(words, codes) => {
                codes.iter().map(|&code| words.spans[code as usize].length as usize).sum()
            }
            Self::Nulls(_) => 0,
        }
    }
}

fn slots_of(values: Values, valid: &Option<NullBuffer>) -> Result<Slots> {
    Ok(match values {
        Values::Coded(codes) => Slots::Coded(spaced(codes, valid, 0)),
        Values::Plain(data, positions) => {
            let found = spaced(spans(&data, &positions)?, valid, Span::default());
            Slots::Plain(Strings::new(data, found))
        }
    })
}

fn codes_of(runs: &[Run], rows: usize) -> Option<Vec<u32>> {
    let mut codes = Vec::with_capacity(rows);
    for run in runs {
        match run {
            Run::Plain(..) => return None,
            Run::Coded(_, more) => codes.extend_from_slice(more),
            Run::Nulls(count) => codes.resize(codes.len() + count, 0),
        }
    }
    Some(codes)
}

/// The spans of each run that is coded, which are empty for nulls.
fn resolve(runs: &[Run], nulls: &NullBuffer) -> Vec<Vec<Span>> {
    let mut end = 0;
    let spans_of = |run: &Run| {
        end += run.len();
        let Run::Coded(words, codes) = run else { return Vec::new() };
        let span = |(&code, is_valid): (&u32, bool)| {
            let Span { start, length } = words.spans[code as usize];
            Span { start, length: length * is_valid as u32 }
        };
        codes.iter().zip(&nulls.slice(end - codes.len(), codes.len())).map(span).collect()
    };
    runs.iter().map(spans_of).collect()
}

fn build(target: &DataType, runs: &[Run], nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    match target {
        DataType::Utf8 => build_as::<GenericStringType<i32>>(runs, nulls),
        DataType::LargeUtf8 => build_as::<GenericStringType<i64>>(runs, nulls),
        DataType::Binary => build_as::<GenericBinaryType<i32>>(runs, nulls),
        _ => build_as::<GenericBinaryType<i64>>(runs, nulls),
    }
}

fn build_as<T: ByteArrayType>(runs: &[Run], nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let total: usize = runs.iter().map(Run::byte_count).sum();
    T::Offset::from_usize(total).ok_or(Error::TooLarge("a batch of strings"))?;
    let mut values = Vec::with_capacity(total + BLOCK);
    let mut offsets = Vec::with_capacity(runs.iter().map(Run::len).sum::<usize>() + 1);
    offsets.push(T::Offset::usize_as(0));
    let mut is_ascii = true;
    for run in runs {
        let start = values.len();
        match *run {
            Run::Nulls(count) => offsets.resize(offsets.len() + count, T::Offset::usize_as(start)),
            Run::Plain(strings, spans) => append(strings, spans.iter(), &mut values, &mut offsets),
            Run::Coded(words, codes) => {
                let spans = &words.spans[..];
                append(
                    words,
                    codes.iter().map(|&code| &spans[code as usize]),
                    &mut values,
                    &mut offsets,
                )
            }
        }
        is_ascii = is_ascii
            && (matches!(run, Run::Plain(known, _) | Run::Coded(known, _) if known.is_ascii)
                || values[start..].is_ascii());
    }
    assert!(values.len() == total && nulls.as_ref().is_none_or(|n| n.len() == offsets.len() - 1));
    // SAFETY: offsets start at zero, and are the running sum of lengths whose total fits them.
    let offsets = unsafe { OffsetBuffer::new_unchecked(offsets.into()) };
    Ok(Arc::new(match is_ascii {
        // SAFETY: the last offset is the end of `values`, and ASCII is UTF-8 wherever it is cut.
        true => unsafe { GenericByteArray::<T>::new_unchecked(offsets, values.into(), nulls) },
        false => GenericByteArray::<T>::try_new(offsets, values.into(), nulls)?,
    }))
}

fn append<'a, O: ArrowNativeType>(
    strings: &Strings,
    spans: impl Iterator<Item = &'a Span>,
    values: &mut Vec<u8>,
    offsets: &mut Vec<O>,
) {
    match strings.longest {
        ..=16 => append_blocks::<16, _>(&strings.data, spans, values, offsets),
        17..=32 => append_blocks::<32, _>(&strings.data, spans, values, offsets),
        _ => append_blocks::<BLOCK, _>(&strings.data, spans, values, offsets),
    }
}

/// `values` has room for the spans and one block more.
fn append_blocks<'a, const SIZE: usize, O: ArrowNativeType>(
    data: &[u8],
    spans: impl Iterator<Item = &'a Span>,
    values: &mut Vec<u8>,
    offsets: &mut Vec<O>,
) {
    let (mut end, room, out) = (values.len(), values.capacity(), values.as_mut_ptr());
    offsets.extend(spans.map(move |span| {
        let (value, length) = (&data[span.start as usize..], span.length as usize);
        assert!(end + length + SIZE <= room);
        // SAFETY: the room for either copy was just checked, and `data` is another allocation.
        unsafe {
            match value.first_chunk::<SIZE>() {
                Some(block) if length <= SIZE => out.add(end).cast::<[u8; SIZE]>().write(*block),
                _ => copy_exactly(&value[..length], out.add(end)),
            }
        }
        end += length;
        O::usize_as(end)
    }));
    // SAFETY: every byte up to the last offset has been written.
    unsafe { values.set_len(offsets[offsets.len() - 1].as_usize()) };
}

/// Out of line, or the compiler merges both kinds of copy into one call of `memcpy`.
#[inline(never)]
unsafe fn copy_exactly(value: &[u8], destination: *mut u8) {
    unsafe { destination.copy_from_nonoverlapping(value.as_ptr(), value.len()) }
}
