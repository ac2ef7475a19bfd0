//! Regular expressions, into which the client also turns LIKE. Matching takes linear time.

use arrow_array::Array;
use arrow_buffer::BooleanBufferBuilder;
use regex::bytes::{Regex, RegexBuilder};

use super::test::ValueTest;
use crate::Result;
use crate::lanes::each_bytes;

/// The time for each byte of text is at worst proportional to the compiled size.
const MAX_COMPILED_BYTES: usize = 128 << 10;

/// Fail unless the kernel takes this pattern.
pub fn check_pattern(pattern: &[u8]) -> Result<()> {
    regex(pattern).map(drop)
}

pub fn compile(pattern: &[u8]) -> Result<ValueTest> {
    let regex = regex(pattern)?;
    Ok(Box::new(move |array| {
        let mut matches = BooleanBufferBuilder::new(array.len());
        each_bytes(array, |_, value| matches.append(regex.is_match(value)))?;
        Ok(matches.finish())
    }))
}

pub fn regex(pattern: &[u8]) -> Result<Regex> {
    Ok(RegexBuilder::new(str::from_utf8(pattern)?).size_limit(MAX_COMPILED_BYTES).build()?)
}
