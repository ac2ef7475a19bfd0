//! Functions of strings. Positions and lengths count code points.

use std::borrow::Cow;

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;

use super::functions::nulls_of_any;
use super::parameters::{Answer, MAX_TEXT_BYTES, Parameters, Prepared, Undecided, by_row, texts};
use super::pattern::regex;
use crate::Result;
use crate::conform::promote;
use crate::lanes::mistyped;

macro_rules! on_texts {
    ($answer:expr) => {
        Ok(Box::new(move |array| Ok(by_row(array, &texts(array)?, $answer))))
    };
}

pub fn lower(parameters: Parameters) -> Result<Prepared> {
    change_case(parameters, str::to_ascii_lowercase, |letter| only(letter.to_lowercase()))
}

pub fn upper(parameters: Parameters) -> Result<Prepared> {
    change_case(parameters, str::to_ascii_uppercase, |letter| only(letter.to_uppercase()))
}

fn change_case(
    parameters: Parameters,
    of_ascii: fn(&str) -> String,
    of_letter: fn(char) -> Option<char>,
) -> Result<Prepared> {
    let chars = |at| Result::Ok(parameters.text(at)?.chars().collect::<Vec<_>>());
    let (exceptions, replacements) = (chars(0)?, chars(1)?);
    let changed = move |letter: char| match exceptions.iter().position(|&one| one == letter) {
        Some(at) => replacements.get(at).copied(),
        None => of_letter(letter).filter(|&other| is_settled(letter, other)),
    };
    on_texts!(|text| match text.is_ascii() {
        true => Ok(Some(of_ascii(text))),
        false => text.chars().map(&changed).collect::<Option<_>>().map(Some).ok_or(Undecided),
    })
}

fn only(mut letters: impl ExactSizeIterator<Item = char>) -> Option<char> {
    if letters.len() == 1 { letters.next() } else { None }
}

/// Whether every version of Unicode in use changes a letter's case in this way.
fn is_settled(letter: char, changed: char) -> bool {
    let is_old = |letter| matches!(letter as u32, ..0x590 | 0x1E00..0x2500 | 0xFF21..0xFF5B);
    let may_gain_case = matches!(letter as u32, 0xA720..0xA800 | 0x16E00..0x16F00);
    if letter == changed { !may_gain_case } else { is_old(letter) && is_old(changed) }
}

pub fn length(_: Parameters) -> Result<Prepared> {
    on_texts!(|text| Ok(Some(text.chars().count() as i64)))
}

pub fn byte_length(_: Parameters) -> Result<Prepared> {
    on_texts!(|text| Ok(Some(text.len() as i64)))
}

pub fn slice(parameters: Parameters) -> Result<Prepared> {
    let (start, end) = (parameters.integer(0)?, parameters.integer(1)?);
    on_texts!(|text| {
        let start = byte_at(text, start);
        Ok(Some(&text[start..byte_at(text, end).max(start)]))
    })
}

/// Where a code point starts. A negative position counts from the end.
fn byte_at(text: &str, position: i64) -> usize {
    let mut starts = text.char_indices().map(|(at, _)| at);
    match usize::try_from(position) {
        Ok(position) if position >= text.len() => text.len(),
        Ok(position) => starts.nth(position).unwrap_or(text.len()),
        Err(_) => starts.nth_back(!position as usize).unwrap_or(0),
    }
}

pub fn trim(parameters: Parameters) -> Result<Prepared> {
    let chars = |at| Result::Ok(parameters.text(at)?.chars().collect::<ahash::AHashSet<_>>());
    let (leading, trailing) = (chars(0)?, chars(1)?);
    on_texts!(|text| {
        let rest = text.trim_start_matches(|letter| leading.contains(&letter));
        Ok(Some(rest.trim_end_matches(|letter| trailing.contains(&letter))))
    })
}

pub fn position(parameters: Parameters) -> Result<Prepared> {
    let part = parameters.text(0)?;
    on_texts!(|text| Ok(Some(
        text.find(&part).map_or(0, |at| text[..at].chars().count() as i64 + 1)
    )))
}

pub fn split_part(parameters: Parameters) -> Result<Prepared> {
    let (separator, position) = (parameters.text(0)?, parameters.integer(1)?);
    on_texts!(|text| {
        let count = if position < 0 { text.split(&separator).count() as i64 } else { 0 };
        Ok(usize::try_from(position + count).ok().and_then(|at| text.split(&separator).nth(at)))
    })
}

pub fn replace(parameters: Parameters) -> Result<Prepared> {
    let (old, new) = (parameters.text(0)?, parameters.text(1)?);
    on_texts!(|text| match text.matches(&old).count() {
        0 => Ok(Some(Cow::from(text))),
        count if count * new.len() > MAX_TEXT_BYTES => Err(Undecided),
        _ => Ok(Some(text.replace(&old, &new).into())),
    })
}

pub fn extract(parameters: Parameters) -> Result<Prepared> {
    let (regex, group) = (regex(&parameters.bytes(0)?)?, parameters.integer(1)? as usize);
    on_texts!(|text| {
        let found = regex.captures(text.as_bytes()).and_then(|groups| groups.get(group));
        found.map(|found| text.get(found.range()).ok_or(Undecided)).transpose()
    })
}

pub fn parse(parameters: Parameters) -> Result<Prepared> {
    fn number<T: std::str::FromStr>(text: &str, is_finite: fn(&T) -> bool) -> Answer<T> {
        let has_word = |word: &str| text.to_ascii_lowercase().contains(word);
        match text.parse().ok().filter(is_finite) {
            Some(number) => Ok(Some(number)),
            None if text.bytes().any(|byte| byte.is_ascii_digit()) => Err(Undecided),
            None if text.contains(['.', '+', '-']) || has_word("inf") || has_word("nan") => {
                Err(Undecided)
            }
            None => Ok(None),
        }
    }
    match parameters.kind {
        DataType::Int64 => on_texts!(|text| number::<i64>(text, |_| true)),
        DataType::Float64 => on_texts!(|text| number::<f64>(text, |real| real.is_finite())),
        _ => Err(mistyped()),
    }
}

/// Strings and integers, one after the other. It is null from the row on where it grows too large.
pub fn concat(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let printed = |array: &ArrayRef| match array.data_type().is_integer() {
        true => promote(array, &DataType::Utf8),
        false => Ok(array.clone()),
    };
    let arrays = arguments.iter().map(printed).collect::<Result<Vec<_>>>()?;
    let parts = arrays.iter().map(texts).collect::<Result<Vec<_>>>()?;
    let (first, nulls) = (arrays.first().ok_or_else(mistyped)?, nulls_of_any(&arrays));
    let joined = by_row(first, &Vec::from_iter(0..first.len()), |row| {
        let size: usize = parts.iter().map(|part| part[row].len()).sum();
        let is_wanted = size <= MAX_TEXT_BYTES && nulls.as_ref().is_none_or(|n| n.is_valid(row));
        Ok(is_wanted.then(|| parts.iter().map(|part| part[row]).collect::<String>()))
    });
    Ok(joined.array)
}
