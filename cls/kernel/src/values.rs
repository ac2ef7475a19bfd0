//! Plainly encoded Parquet values, copied by position without being interpreted.

use bytes::Bytes;
use parquet::errors::Result;

use crate::hybrid::truncated;

/// Bytes a value; `None` for byte arrays, each of which follows its four-byte length.
pub type Width = Option<usize>;

/// Append the values at `positions`, which ascend, to `out`.
pub fn copy_plain(data: &[u8], width: Width, positions: &[u32], out: &mut Vec<u8>) -> Result<()> {
    if let Some(width) = width {
        return copy_fixed(data, width, positions, out);
    }
    let (mut offset, mut next) = (0, 0);
    for &position in positions {
        for _ in next..position {
            offset = end_of_value(data, offset)?;
        }
        let end = end_of_value(data, offset)?;
        out.extend_from_slice(data.get(offset..end).ok_or_else(truncated)?);
        (offset, next) = (end, position + 1);
    }
    Ok(())
}

/// A dictionary page, from which values are copied in any order.
pub struct Dictionary {
    data: Bytes,
    width: Width,
    /// For byte arrays: where each value starts, and where the last one ends.
    offsets: Vec<usize>,
}

impl Dictionary {
    pub fn new(data: Bytes, width: Width, count: usize) -> Result<Self> {
        let mut offsets = Vec::new();
        if width.is_none() {
            offsets.reserve(count.min(data.len() / 4) + 1);
            offsets.push(0);
            for index in 0..count {
                offsets.push(end_of_value(&data, offsets[index])?);
            }
        }
        Ok(Self { data, width, offsets })
    }

    pub fn copy(&self, indices: &[u32], out: &mut Vec<u8>) -> Result<()> {
        if let Some(width) = self.width {
            return copy_fixed(&self.data, width, indices, out);
        }
        for &index in indices {
            let ends =
                self.offsets.get(index as usize..index as usize + 2).ok_or_else(truncated)?;
            out.extend_from_slice(self.data.get(ends[0]..ends[1]).ok_or_else(truncated)?);
        }
        Ok(())
    }
}

#[inline]
fn end_of_value(data: &[u8], offset: usize) -> Result<usize> {
    let length = data.get(offset..offset + 4).ok_or_else(truncated)?;
    Ok(offset + 4 + u32::from_le_bytes(length.try_into().expect("four bytes")) as usize)
}

fn copy_fixed(data: &[u8], width: usize, positions: &[u32], out: &mut Vec<u8>) -> Result<()> {
    let Some(&last) = positions.iter().max() else { return Ok(()) };
    if (last as usize + 1) * width > data.len() {
        return Err(truncated());
    }
    let start = out.len();
    out.resize(start + positions.len() * width, 0);
    let out = &mut out[start..];
    // The common widths get a loop of their own, in which each copy is one move.
    match width {
        0 => {}
        4 => copy_each(data, 4, positions, out),
        8 => copy_each(data, 8, positions, out),
        _ => copy_each(data, width, positions, out),
    }
    Ok(())
}

#[inline(always)]
fn copy_each(data: &[u8], width: usize, positions: &[u32], out: &mut [u8]) {
    for (slot, &position) in out.chunks_exact_mut(width).zip(positions) {
        slot.copy_from_slice(&data[position as usize * width..][..width]);
    }
}
