//! One variant for each way in which a caller reacts.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Debug)]
pub enum Error {
    /// The bytes are not those that the writer stored.
    ChecksumMismatch,
    /// The input ends before a range that the request names.
    ShortInput,
    /// The call is past a limit of the storage side; the client has none.
    TooLarge(&'static str),
    /// One batch ran far past the deadline, because it was slow or the process was starved.
    OutOfTime,
    /// Arithmetic or a sum has left the range of its type.
    Overflow,
    /// The input could not be read, and this is its own account of why.
    Input(Box<dyn std::error::Error + Send + Sync>),
    Invalid(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }

    /// Run `work`, which may panic: arrow-rs does on some damaged files.
    pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            Err(Self::invalid(text.unwrap_or("the Parquet library panicked")))
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ChecksumMismatch => f.write_str("a column chunk does not match its checksum"),
            Self::ShortInput => f.write_str("the data ends inside a column chunk"),
            Self::TooLarge(what) => write!(f, "{what} is too large for one call"),
            Self::OutOfTime => f.write_str("the work on an expression is too large for one call"),
            Self::Overflow => f.write_str("a result does not fit its type"),
            Self::Input(cause) => cause.fmt(f),
            Self::Invalid(message) => f.write_str(message),
        }
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Invalid(error.to_string())
    }
}
