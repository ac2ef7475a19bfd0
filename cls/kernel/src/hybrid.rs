//! Parquet's hybrid of run-length and bit-packed runs, read at chosen positions only.

use parquet::errors::{ParquetError, Result};

pub fn truncated() -> ParquetError {
    ParquetError::General("a page holds fewer values than it claims".to_owned())
}

/// The values at `positions`, which ascend.
pub fn pick(mut data: &[u8], bit_width: u8, mut positions: &[u32]) -> Result<Vec<u32>> {
    if bit_width > 32 {
        return Err(ParquetError::General(format!("a page has a bit width of {bit_width}")));
    }
    if bit_width == 0 {
        return Ok(vec![0; positions.len()]);
    }
    let mut out = Vec::with_capacity(positions.len());
    let width = bit_width as usize;
    let mask = (1u64 << width) - 1;
    let mut run_start = 0;
    while let Some(&next) = positions.first() {
        let header = take_varint(&mut data)?;
        let (packed, count) = (header & 1 == 1, header >> 1);
        let (values, bytes) =
            if packed { (count * 8, count * width) } else { (count, width.div_ceil(8)) };
        let run_end = run_start + values;
        if (next as usize) < run_end {
            // No more than `values` positions can fall in the run, which keeps the search short.
            let candidates = &positions[..positions.len().min(values)];
            let inside = candidates.partition_point(|&position| (position as usize) < run_end);
            let (here, later) = positions.split_at(inside);
            let last_bit =
                if packed { (here[inside - 1] as usize - run_start + 1) * width } else { width };
            if last_bit > data.len() * 8 {
                return Err(truncated());
            }
            if packed {
                out.extend(here.iter().map(|&position| {
                    let bit = (position as usize - run_start) * width;
                    ((word_at(data, bit / 8) >> (bit % 8)) & mask) as u32
                }));
            } else {
                out.resize(out.len() + inside, (word_at(data, 0) & mask) as u32);
            }
            positions = later;
        }
        data = data.get(bytes..).unwrap_or_default();
        run_start = run_end;
    }
    Ok(out)
}

/// Whether the data opens with one run of `count` or more times `value`, which fits a byte.
pub fn is_constant(mut data: &[u8], count: usize, value: u8) -> bool {
    let long_run =
        take_varint(&mut data).is_ok_and(|header| header & 1 == 0 && header >> 1 >= count);
    long_run && data.first() == Some(&value)
}

/// Append one run of a value that fits a byte.
pub fn push_run(out: &mut Vec<u8>, value: u8, count: usize) {
    let mut header = count << 1;
    while header >= 0x80 {
        out.push(header as u8 | 0x80);
        header >>= 7;
    }
    out.extend([header as u8, value]);
}

#[inline]
fn word_at(data: &[u8], offset: usize) -> u64 {
    match data.get(offset..offset + 8) {
        Some(word) => u64::from_le_bytes(word.try_into().expect("eight bytes")),
        None => data[offset..].iter().rev().fold(0, |word, &byte| word << 8 | byte as u64),
    }
}

#[inline]
fn take_varint(data: &mut &[u8]) -> Result<usize> {
    let mut value = 0;
    for (index, &byte) in data.iter().take(5).enumerate() {
        value |= ((byte & 0x7f) as usize) << (7 * index);
        if byte < 0x80 {
            *data = &data[index + 1..];
            return Ok(value);
        }
    }
    Err(truncated())
}
