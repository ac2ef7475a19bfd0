//! Parquet's hybrid of run-length and bit-packed runs, read at chosen positions only.

use parquet::errors::{ParquetError, Result};

/// Positions are dense if they are more than one in so many.
const DENSE: usize = 3;

pub fn truncated() -> ParquetError {
    ParquetError::General("a page holds fewer values than it claims".to_owned())
}

/// Some of a page's rows or values.
pub enum Positions {
    /// The first so many.
    First(usize),
    /// In ascending order.
    Listed(Vec<u32>),
}

impl Positions {
    pub fn len(&self) -> usize {
        match self {
            Self::First(count) => *count,
            Self::Listed(positions) => positions.len(),
        }
    }

    /// One past the last.
    pub fn end(&self) -> usize {
        match self {
            Self::First(count) => *count,
            Self::Listed(positions) => positions.last().map_or(0, |&last| last as usize + 1),
        }
    }

    pub fn into_list(self) -> Vec<u32> {
        match self {
            Self::First(count) => (0..count as u32).collect(),
            Self::Listed(positions) => positions,
        }
    }
}

/// Fail unless all `positions` are among `count` values.
pub fn check_below(count: usize, positions: &[u32]) -> Result<()> {
    let count = count.min(u32::MAX as usize) as u32;
    let is_beyond = positions.iter().fold(false, |any, &position| any | (position >= count));
    if is_beyond { Err(truncated()) } else { Ok(()) }
}

/// The values at `positions`.
pub fn pick(data: &[u8], bit_width: u8, positions: &Positions) -> Result<Vec<u32>> {
    match (bit_width, positions) {
        (33.., _) => Err(ParquetError::General(format!("a page has a bit width of {bit_width}"))),
        (0, _) => Ok(vec![0; positions.len()]),
        (_, Positions::First(count)) => first(data, bit_width.into(), *count),
        // Where many are wanted, unpacking all in bulk costs less than finding each.
        (_, Positions::Listed(listed)) if listed.len() * DENSE > positions.end() => {
            let all = first(data, bit_width.into(), positions.end())?;
            Ok(listed.iter().map(|&position| all[position as usize]).collect())
        }
        (_, Positions::Listed(listed)) => few(data, bit_width.into(), listed),
    }
}

struct Run<'a> {
    is_packed: bool,
    count: usize,
    /// From the run's first value to the end of the page.
    data: &'a [u8],
}

impl<'a> Run<'a> {
    #[inline]
    fn take(data: &mut &'a [u8], width: usize) -> Result<Self> {
        let header = take_varint(data)?;
        let (is_packed, count) = (header & 1 == 1, header >> 1);
        let (count, bytes) =
            if is_packed { (count * 8, count * width) } else { (count, width.div_ceil(8)) };
        let run = Self { is_packed, count, data };
        *data = data.get(bytes..).unwrap_or_default();
        Ok(run)
    }

    /// Fail unless the page holds the run's first `count` values.
    fn check(&self, count: usize, width: usize) -> Result<()> {
        let bits = if self.is_packed { count * width } else { width };
        if bits > self.data.len() * 8 { Err(truncated()) } else { Ok(()) }
    }

    #[inline]
    fn value(&self, index: usize, width: usize) -> u32 {
        let bit = index * width;
        ((word_at(self.data, bit / 8) >> (bit % 8)) & ((1 << width) - 1)) as u32
    }
}

fn first(mut data: &[u8], width: usize, count: usize) -> Result<Vec<u32>> {
    let mut out = Vec::with_capacity(count);
    while out.len() < count {
        let run = Run::take(&mut data, width)?;
        let (start, wanted) = (out.len(), run.count.min(count - out.len()));
        run.check(wanted, width)?;
        if !run.is_packed {
            out.resize(start + wanted, run.value(0, width));
            continue;
        }
        macro_rules! unpack_by_width {
            ($($width:literal)*) => {
                match width {
                    $($width => unpack::<$width>(run.data, wanted / 8, &mut out),)*
                    _ => {}
                }
            };
        }
        unpack_by_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20);
        out.extend((out.len() - start..wanted).map(|index| run.value(index, width)));
    }
    Ok(out)
}

/// Append up to `groups` groups of eight values, with shifts that are known when compiling.
fn unpack<const WIDTH: usize>(data: &[u8], groups: usize, out: &mut Vec<u32>) {
    // A value is read as eight bytes, so the page's last groups are left to the caller.
    let groups = groups.min(data.len().saturating_sub(8) / WIDTH);
    out.extend((0..groups).flat_map(|group| {
        let bytes = &data[group * WIDTH..][..WIDTH + 8];
        std::array::from_fn::<_, 8, _>(|index| {
            let bit = index * WIDTH;
            ((word_at(bytes, bit / 8) >> (bit % 8)) & ((1 << WIDTH) - 1)) as u32
        })
    }));
}

fn few(mut data: &[u8], width: usize, mut positions: &[u32]) -> Result<Vec<u32>> {
    let mut out = Vec::with_capacity(positions.len());
    let mut run_start = 0;
    while let Some(&next) = positions.first() {
        let run = Run::take(&mut data, width)?;
        let run_end = run_start + run.count;
        if (next as usize) < run_end {
            // No more positions than it has values can fall in the run, which keeps this short.
            let candidates = &positions[..positions.len().min(run.count)];
            let inside = candidates.partition_point(|&position| (position as usize) < run_end);
            let (here, later) = positions.split_at(inside);
            run.check(here[inside - 1] as usize - run_start + 1, width)?;
            if run.is_packed {
                out.extend(here.iter().map(|&at| run.value(at as usize - run_start, width)));
            } else {
                out.resize(out.len() + inside, run.value(0, width));
            }
            positions = later;
        }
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
