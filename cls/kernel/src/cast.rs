//! Conversions that may not fit a value. They keep it exactly, or fail, or are pyarrow's own.

use std::sync::OnceLock;

use arrow_array::{Array, ArrayRef, new_null_array};
use arrow_schema::DataType;

use crate::conform::promote;
use crate::{Error, Result};

pub type Cast = fn(&ArrayRef, &DataType) -> Result<ArrayRef>;

/// pyarrow's cast, which only the client has. It parses, prints and rounds unlike arrow-rs.
pub static PYARROW_CAST: OnceLock<Cast> = OnceLock::new();

/// Convert, and prove that nothing was lost by converting back.
pub fn exactly(array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    let stored = array.data_type();
    let converted = promote(array, target)?;
    if promote(&converted, stored).is_ok_and(|back| back.as_ref() == array.as_ref()) {
        return Ok(converted);
    }
    Err(Error::invalid(format!(
        "a value of type {stored} would change if it were read as {target}"
    )))
}

/// What pyarrow's cast gives. Where it would refuse values that fit exactly, they may be returned.
pub fn as_pyarrow(array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    if array.logical_null_count() == array.len() {
        return Ok(new_null_array(target, array.len()));
    }
    if libraries_agree(array.data_type(), target)
        && let Ok(converted) = exactly(array, target)
    {
        return Ok(converted);
    }
    let cast = PYARROW_CAST.get().ok_or_else(|| {
        Error::invalid(format!("only the client can read {} as {target}", array.data_type()))
    })?;
    promote(&cast(array, target)?, target)
}

/// Whether a conversion that can be undone has the same result in arrow-rs and in pyarrow.
fn libraries_agree(stored: &DataType, target: &DataType) -> bool {
    use DataType::*;
    let is_text = |kind: &DataType| matches!(kind, Utf8 | LargeUtf8 | Utf8View);
    match (stored, target) {
        (Timestamp(..), Timestamp(..))
        | (Timestamp(_, None), Date32)
        | (Duration(_), Duration(_))
        | (Time32(_) | Time64(_), Time32(_) | Time64(_)) => true,
        _ if stored.is_integer() => target.is_numeric() || is_text(target),
        _ if target.is_integer() => stored.is_numeric() || is_text(stored),
        _ => {
            stored.is_numeric()
                && target.is_numeric()
                && stored.is_floating() == target.is_floating()
        }
    }
}
