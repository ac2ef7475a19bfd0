//! Plainly encoded Parquet values, found and copied by position without being interpreted.

use bytes::Bytes;
use parquet::errors::Result;

use super::hybrid::{Positions, check_below, truncated};

/// Bytes a value; `None` for byte arrays, each of which follows its four-byte length.
pub type Width = Option<usize>;

/// Where a byte array lies in its page, after its length.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: u32,
    pub length: u32,
}

/// The byte arrays at `positions`. Each is within `data`.
pub fn spans(data: &[u8], positions: &Positions) -> Result<Vec<Span>> {
    match positions {
        Positions::First(count) => spans_at(data, 0..*count as u32),
        Positions::Listed(positions) => spans_at(data, positions.iter().copied()),
    }
}

fn spans_at(data: &[u8], positions: impl Iterator<Item = u32>) -> Result<Vec<Span>> {
    let mut found = Vec::with_capacity(positions.size_hint().0.min(data.len() / 4));
    let (mut end, mut length, mut next) = (0, 0, 0);
    for position in positions {
        while next <= position {
            let prefix = data.get(end..end + 4).ok_or_else(truncated)?;
            length = u32::from_le_bytes(prefix.try_into().expect("four bytes"));
            end += 4 + length as usize;
            next += 1;
        }
        found.push(Span { start: (end - length as usize) as u32, length });
    }
    if end > data.len() { Err(truncated()) } else { Ok(found) }
}

/// Append the values at `positions` to `out`.
pub fn copy_plain(
    data: &[u8],
    width: Width,
    positions: Positions,
    out: &mut Vec<u8>,
) -> Result<()> {
    match width {
        Some(width) => copy_fixed(data, width, &positions.into_list(), out),
        None => {
            spans(data, &positions)?.iter().for_each(|span| copy_prefixed(data, span, out));
            Ok(())
        }
    }
}

/// A dictionary page, from which values are copied in any order.
#[derive(Default)]
pub struct Dictionary {
    data: Bytes,
    width: Width,
    /// Of each byte array.
    spans: Vec<Span>,
}

impl Dictionary {
    pub fn new(data: Bytes, width: Width, count: usize) -> Result<Self> {
        let spans = spans(&data, &Positions::First(if width.is_none() { count } else { 0 }))?;
        Ok(Self { data, width, spans })
    }

    pub fn copy(&self, codes: &[u32], out: &mut Vec<u8>) -> Result<()> {
        if let Some(width) = self.width {
            return copy_fixed(&self.data, width, codes, out);
        }
        for &code in codes {
            copy_prefixed(&self.data, self.spans.get(code as usize).ok_or_else(truncated)?, out);
        }
        Ok(())
    }
}

fn copy_prefixed(data: &[u8], span: &Span, out: &mut Vec<u8>) {
    out.extend_from_slice(&data[span.start as usize - 4..][..4 + span.length as usize]);
}

fn copy_fixed(data: &[u8], width: usize, positions: &[u32], out: &mut Vec<u8>) -> Result<()> {
    check_below(data.len().checked_div(width).unwrap_or(usize::MAX), positions)?;
    match width {
        4 => copy_words::<4>(data, positions, out),
        8 => copy_words::<8>(data, positions, out),
        _ => positions
            .iter()
            .for_each(|&at| out.extend_from_slice(&data[at as usize * width..][..width])),
    }
    Ok(())
}

/// The common widths get a loop of their own, in which each copy is one move.
fn copy_words<const WIDTH: usize>(data: &[u8], positions: &[u32], out: &mut Vec<u8>) {
    let (words, _) = data.as_chunks::<WIDTH>();
    out.extend(positions.iter().flat_map(|&position| words[position as usize]));
}
