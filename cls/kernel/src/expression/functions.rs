//! The functions that an expression can call. `model/{expression,functions}.py` say what each one means.
//!
//! To add one, give it a row in one of the two lists; workers then announce it. A name's meaning
//! never changes, since clients of other releases rely on it.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, BooleanArray, Datum, new_null_array};
use arrow_buffer::NullBuffer;
use arrow_ord::cmp;
use arrow_schema::{ArrowError, DataType};

use super::parameters::{Parameters, Prepared};
use super::value::Value;
use super::{arithmetic, json, logic, nested, text, times};
use crate::Result;
use crate::conform::{promote, struct_field};
use crate::lanes::{mistyped, sortable};

use Function::{Checked, Logic, Plain};

/// It gives its first argument. An aggregation groups by the others instead.
pub const REPRESENTATIVE: &str = "representative";

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("add", Checked(arithmetic::add)),
    ("subtract", Checked(arithmetic::subtract)),
    ("multiply", Checked(arithmetic::multiply)),
    ("divide", Plain(arithmetic::divide)),
    ("cast", Checked(arithmetic::cast)),
    ("equal", Plain(|arguments, _| compare(cmp::eq, arguments))),
    ("not_equal", Plain(|arguments, _| compare(cmp::neq, arguments))),
    ("less", Plain(|arguments, _| compare(cmp::lt, arguments))),
    ("less_or_equal", Plain(|arguments, _| compare(cmp::lt_eq, arguments))),
    ("not", Plain(not)),
    ("field", Plain(field)),
    ("case", Logic(logic::case)),
    ("coalesce", Logic(logic::coalesce)),
    ("recover", Logic(logic::recover)),
    ("fail_if", Logic(logic::fail_if)),
    (REPRESENTATIVE, Logic(|arguments, _, _| arguments.first().cloned().ok_or_else(mistyped))),
    ("quotient", Checked(arithmetic::quotient)),
    ("remainder", Checked(arithmetic::remainder)),
    ("to_integer", Checked(arithmetic::to_integer)),
    ("concat", Checked(text::concat)),
    ("size", Plain(nested::size)),
    ("find", Plain(nested::find)),
    ("element", Plain(nested::element)),
];

/// Takes the literals that follow a call's first argument.
type Preparation = fn(Parameters) -> Result<Prepared>;

pub const PREPARED_FUNCTIONS: &[(&str, Preparation)] = &[
    ("round", arithmetic::round),
    ("in_bitmap", arithmetic::in_bitmap),
    ("shift", times::shift),
    ("floor_divide", times::floor_divide),
    ("round_divide", times::round_divide),
    ("modulo", times::modulo),
    ("month_of_day", times::month_of_day),
    ("first_day_of_month", times::first_day_of_month),
    ("format_time", times::format_time),
    ("lower", text::lower),
    ("upper", text::upper),
    ("length", text::length),
    ("byte_length", text::byte_length),
    ("slice", text::slice),
    ("trim", text::trim),
    ("position", text::position),
    ("split_part", text::split_part),
    ("replace", text::replace),
    ("extract", text::extract),
    ("parse", text::parse),
    ("json_valid", json::valid),
    ("json_exists", json::exists),
    ("json_source", json::source),
    ("json_value", json::value),
    ("json_text", json::text),
];

/// Takes arrays of one length, none of them a dictionary array, and the type of the result.
/// The result is null wherever an argument is.
type OnArrays = fn(&[ArrayRef], &DataType) -> Result<ArrayRef>;

#[derive(Clone, Copy)]
pub enum Function {
    Plain(OnArrays),
    /// Any other null in its result stands for a value that does not fit the type.
    Checked(OnArrays),
    /// It is also given the number of rows, and deals with nulls and failures itself.
    Logic(fn(&[Value], &DataType, usize) -> Result<Value>),
}

impl Function {
    /// Whether it gives null for a null.
    pub fn is_strict(self) -> bool {
        !matches!(self, Logic(_))
    }

    pub fn apply(self, arguments: &[Value], kind: &DataType, rows: usize) -> Result<Value> {
        let function = match self {
            Logic(function) => return function(arguments, kind, rows),
            Plain(function) | Checked(function) => function,
        };
        let arrays = arguments.iter().map(Value::plain).collect::<Result<Vec<_>>>()?;
        let nulls = nulls_of_any(&arrays);
        let null_count = nulls.as_ref().map_or(0, NullBuffer::null_count);
        let array =
            if null_count == rows { new_null_array(kind, rows) } else { function(&arrays, kind)? };
        let mut value = Value::from(array);
        if matches!(self, Checked(_)) && value.array.logical_null_count() > null_count {
            let missing = !&value.valid_rows();
            value.failed = Some(nulls.iter().fold(missing, |rows, nulls| &rows & nulls.inner()));
        }
        Ok(value.failing(arguments.iter().flat_map(|argument| &argument.failed)))
    }
}

pub fn nulls_of_any(arrays: &[ArrayRef]) -> Option<NullBuffer> {
    let each = arrays.iter().map(|array| array.logical_nulls());
    each.fold(None, |all, nulls| NullBuffer::union(all.as_ref(), nulls.as_ref()))
}

type Comparison = fn(&dyn Datum, &dyn Datum) -> std::result::Result<BooleanArray, ArrowError>;

fn compare(comparison: Comparison, arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let [left, right] = arguments else { return Err(mistyped()) };
    // Strings may differ in the width of their offsets.
    let right = promote(right, left.data_type())?;
    Ok(Arc::new(comparison(&sortable(left.clone()), &sortable(right))?))
}

fn not(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let array = arguments.first().and_then(|only| only.as_boolean_opt()).ok_or_else(mistyped)?;
    Ok(Arc::new(BooleanArray::new(!array.values(), array.nulls().cloned())))
}

/// The arguments are a struct and the position of one of its fields, as a literal.
fn field(arguments: &[ArrayRef], _: &DataType) -> Result<ArrayRef> {
    let [outer, position] = arguments else { return Err(mistyped()) };
    let position = position.as_primitive_opt::<Int32Type>().ok_or_else(mistyped)?.value(0);
    struct_field(outer, position as usize)
}
