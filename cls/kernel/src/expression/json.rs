//! Paths in JSON text. A document is checked whole, in one pass, and nothing is built from it.
//!
//! Hosts differ on what the standard forbids or leaves open: NaN, a trailing comma, a repeated key,
//! how a number or a nested value is printed. Rows that depend on any of these fail.

use std::borrow::Cow;

use super::parameters::{Answer, Parameters, Prepared, Undecided, by_row, integers, texts};
use crate::Result;

const MAX_DEPTH: usize = 128;

enum Step {
    Key(String),
    Index(i64),
}

enum Fault {
    Malformed,
    /// Some hosts take it.
    Unusual,
}

use Fault::{Malformed, Unusual};

type Parsed<T> = std::result::Result<T, Fault>;

pub fn valid(_: Parameters) -> Result<Prepared> {
    Ok(Box::new(|array| {
        Ok(by_row(array, &texts(array)?, |text| match find(text, &[]) {
            Err(Unusual) => Err(Undecided),
            found => Ok(Some(found.is_ok())),
        }))
    }))
}

pub fn exists(parameters: Parameters) -> Result<Prepared> {
    let path = path_of(&parameters)?;
    Ok(Box::new(move |array| {
        let exists = |text| Ok(Some(find(text, &path).or(Err(Undecided))?.is_some()));
        Ok(by_row(array, &texts(array)?, exists))
    }))
}

/// The value as it is written.
pub fn source(parameters: Parameters) -> Result<Prepared> {
    at_path(&parameters, |value| Ok(Some(value.into())))
}

/// The value as a JSON library would write it.
pub fn value(parameters: Parameters) -> Result<Prepared> {
    at_path(&parameters, |value| if value.contains('\\') { Err(Undecided) } else { printed(value) })
}

/// The same, but a string loses its quotes and escapes, and a null is SQL's.
pub fn text(parameters: Parameters) -> Result<Prepared> {
    at_path(&parameters, |value| match value {
        "null" => Ok(None),
        _ if value.starts_with('"') => unquoted(value).map(Some).or(Err(Undecided)),
        _ => printed(value),
    })
}

fn at_path(parameters: &Parameters, shown: fn(&str) -> Answer<Cow<str>>) -> Result<Prepared> {
    let path = path_of(parameters)?;
    Ok(Box::new(move |array| {
        let answer = |text| find(text, &path).or(Err(Undecided))?.map_or(Ok(None), shown);
        Ok(by_row(array, &texts(array)?, answer))
    }))
}

fn path_of(parameters: &Parameters) -> Result<Vec<Step>> {
    let step = |(at, literal)| match integers(literal) {
        Ok(index) => Ok(Step::Index(index[0])),
        Err(_) => parameters.text(at).map(Step::Key),
    };
    parameters.literals.iter().enumerate().map(step).collect()
}

fn printed(value: &str) -> Answer<Cow<'_, str>> {
    match value.as_bytes()[0] {
        b'[' | b'{' => Err(Undecided),
        b'-' | b'0'..=b'9' if value.contains(['.', 'e', 'E']) => {
            let real: f64 = value.parse().or(Err(Undecided))?;
            let digits = real.to_string();
            // Libraries choose an exponent at different sizes. They also differ in the last of 16
            // or 17 digits if the value lies halfway, which takes a short binary fraction.
            let may_tie = digits.len() > 16 && (real * (1u64 << 30) as f64).fract() == 0.0;
            if may_tie || !(real == 0.0 || (1e-5..1e15).contains(&real.abs())) {
                return Err(Undecided);
            }
            Ok(Some(if digits.contains('.') { digits } else { digits + ".0" }.into()))
        }
        _ if value == "-0" => Err(Undecided),
        _ => Ok(Some(value.into())),
    }
}

/// The text of a string, given with its quotes.
fn unquoted(string: &str) -> Parsed<Cow<'_, str>> {
    let mut rest = &string[1..string.len() - 1];
    let mut text = String::new();
    while let Some((plain, escaped)) = rest.split_once('\\') {
        let (letter, size) = escape(escaped.as_bytes())?;
        text.push_str(plain);
        text.push(letter);
        rest = &escaped[size..];
    }
    Ok(if text.is_empty() { rest.into() } else { (text + rest).into() })
}

/// The character that an escape stands for, and the bytes that it takes after its backslash.
fn escape(bytes: &[u8]) -> Parsed<(char, usize)> {
    let unit = |at: usize| {
        let mut digits = bytes.get(at..at + 4).ok_or(Malformed)?.iter();
        let add = |unit: u16, &digit: &u8| Some(unit << 4 | (digit as char).to_digit(16)? as u16);
        digits.try_fold(0, add).ok_or(Malformed)
    };
    match *bytes.first().ok_or(Malformed)? {
        b'u' => {
            let second = if bytes.get(5..7) == Some(b"\\u") { unit(7)? } else { 0 };
            let first = char::decode_utf16([unit(1)?, second]).next().and_then(|one| one.ok());
            first.map(|letter| (letter, 6 * letter.len_utf16() - 1)).ok_or(Unusual)
        }
        name => {
            let at = b"\"\\/bfnrt".iter().position(|&known| known == name).ok_or(Malformed)?;
            Ok((b"\"\\/\x08\x0C\n\r\t"[at] as char, 1))
        }
    }
}

/// The text of the value at a path.
fn find<'a>(text: &'a str, path: &[Step]) -> Parsed<Option<&'a str>> {
    let mut reader = Reader { text, at: 0, found: None };
    reader.value(Some(path), 0)?;
    if reader.peek().is_some() { Err(Malformed) } else { Ok(reader.found) }
}

struct Reader<'a> {
    text: &'a str,
    at: usize,
    found: Option<&'a str>,
}

impl<'a> Reader<'a> {
    /// Pass over a value. `path` is what is left of the path, if that leads through here.
    fn value(&mut self, path: Option<&[Step]>, depth: usize) -> Parsed<()> {
        let first = self.peek().ok_or(Malformed)?;
        let start = self.at;
        match first {
            b'"' => self.string().map(drop)?,
            b'{' | b'[' if depth == MAX_DEPTH => return Err(Unusual),
            b'{' => self.members(b'}', path.and_then(<[_]>::split_first), depth)?,
            b'[' => self.members(b']', path.and_then(<[_]>::split_first), depth)?,
            _ => self.word()?,
        }
        if path.is_some_and(<[_]>::is_empty) {
            self.found = Some(&self.text[start..self.at]);
        }
        Ok(())
    }

    fn members(&mut self, end: u8, path: Option<(&Step, &[Step])>, depth: usize) -> Parsed<()> {
        self.at += 1;
        let (mut index, mut has_matched) = (0, false);
        while !self.skips(end) {
            if index > 0 && !self.skips(b',') {
                return Err(Malformed);
            }
            if self.peek() == Some(end) {
                return Err(Unusual);
            }
            let key = if end == b'}' { Some(self.key()?) } else { None };
            let matches = match (path, key) {
                (Some((Step::Key(wanted), _)), Some(key)) => unquoted(key)? == *wanted,
                (Some((&Step::Index(wanted), _)), None) => index == wanted,
                _ => false,
            };
            if matches && std::mem::replace(&mut has_matched, true) {
                return Err(Unusual);
            }
            self.value(path.filter(|_| matches).map(|(_, rest)| rest), depth + 1)?;
            index += 1;
        }
        Ok(())
    }

    fn key(&mut self) -> Parsed<&'a str> {
        let key = if self.peek() == Some(b'"') { self.string()? } else { return Err(Malformed) };
        if self.skips(b':') { Ok(key) } else { Err(Malformed) }
    }

    fn string(&mut self) -> Parsed<&'a str> {
        let start = self.at;
        self.at += 1;
        loop {
            self.run(|byte| byte != b'"' && byte != b'\\' && byte >= b' ');
            match &self.text.as_bytes()[self.at..] {
                [b'\\', rest @ ..] => self.at += 1 + escape(rest)?.1,
                [b'"', ..] => break self.at += 1,
                _ => return Err(Malformed),
            }
        }
        Ok(&self.text[start..self.at])
    }

    /// A number, `true`, `false` or `null`.
    fn word(&mut self) -> Parsed<()> {
        let word = self.run(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
        let unsigned = word.strip_prefix(b"-").unwrap_or(word);
        let starts = |with: &[u8]| unsigned.get(..3).is_some_and(|s| s.eq_ignore_ascii_case(with));
        match word {
            b"true" | b"false" | b"null" => Ok(()),
            _ if is_number(unsigned) => Ok(()),
            _ if starts(b"nan") || starts(b"inf") => Err(Unusual),
            _ => Err(Malformed),
        }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        self.run(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r'));
        self.text.as_bytes().get(self.at).copied()
    }

    fn skips(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += is_next as usize;
        is_next
    }

    fn run(&mut self, belongs: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = &self.text.as_bytes()[self.at..];
        let length = rest.iter().position(|&byte| !belongs(byte)).unwrap_or(rest.len());
        self.at += length;
        &rest[..length]
    }
}

fn is_number(unsigned: &[u8]) -> bool {
    fn after_digits(bytes: &[u8]) -> Option<&[u8]> {
        let count = bytes.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &bytes[count..])
    }
    let mut rest = unsigned.strip_prefix(b"0").or_else(|| after_digits(unsigned));
    if let Some([b'.', fraction @ ..]) = rest {
        rest = after_digits(fraction);
    }
    if let Some([b'e' | b'E', b'+' | b'-', power @ ..] | [b'e' | b'E', power @ ..]) = rest {
        rest = after_digits(power);
    }
    rest.is_some_and(<[_]>::is_empty)
}
