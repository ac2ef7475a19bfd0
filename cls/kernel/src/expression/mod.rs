//! Evaluates expressions: filters, group keys, the arguments of aggregates and computed columns.
//!
//! Every part of an expression is evaluated for every row of a batch. An overflow is therefore
//! noted for its row, and becomes an error only if a result depends on it: as in SQL, the branch
//! that a CASE does not take cannot fail.

mod arithmetic;
mod bloom;
mod bytes;
mod functions;
mod json;
mod logic;
mod nested;
mod numbers;
mod parameters;
mod pattern;
mod test;
mod text;
mod times;
mod value;

use std::time::{Duration, Instant};

use ahash::AHashMap;
use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_buffer::BooleanBuffer;
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_schema::DataType;
use arrow_select::take::take;
use offload_protocol::{Expression, ExpressionKind};

pub use self::bloom::bloom_filter;
pub use self::functions::REPRESENTATIVE;
use self::functions::{FUNCTIONS, Function, PREPARED_FUNCTIONS};
use self::parameters::{Parameters, Prepared};
pub use self::pattern::check_pattern;
use self::test::Test;
pub use self::value::Value;
use crate::ipc::read_batch;
use crate::{Error, Result};

/// Up to this many tests of numbers and strings are quick on any batch.
const MAX_QUICK_NODES: usize = 64;
/// A batch that takes longer than this is given up once its deadline has passed.
const MAX_BATCH_TIME: Duration = Duration::from_millis(350);

/// All that a request may name among its `needs`.
pub fn features() -> impl Iterator<Item = &'static str> {
    let functions = FUNCTIONS.iter().map(|&(name, _)| name);
    let prepared = PREPARED_FUNCTIONS.iter().map(|&(name, _)| name);
    offload_protocol::FEATURES.into_iter().chain(functions).chain(prepared)
}

/// Several expressions, compiled so that a call which they share is made once.
#[derive(Default)]
pub struct Program {
    /// Each comes after its operands.
    nodes: Vec<Node>,
    results: Vec<usize>,
    has_pattern_or_call: bool,
    deadline: Option<Instant>,
}

struct Node {
    operation: Operation,
    operands: Vec<usize>,
    /// The node after which this one's value can be freed.
    last_user: usize,
}

enum Operation {
    Column(u32),
    /// One value, which is repeated for those who use it.
    Literal(ArrayRef),
    Test(Test),
    Call(Function, DataType),
    Prepared(Prepared),
}

/// The nodes that a program has so far.
#[derive(Default)]
struct Known<'a> {
    columns: AHashMap<u32, usize>,
    calls: AHashMap<&'a Expression, usize>,
}

impl Program {
    pub fn compile<'a>(expressions: impl IntoIterator<Item = &'a Expression>) -> Result<Self> {
        let (mut program, mut known) = (Self::default(), Known::default());
        for expression in expressions {
            let result = program.add(expression, &mut known)?;
            program.nodes[result].last_user = usize::MAX;
            program.results.push(result);
        }
        Ok(program)
    }

    /// Callers stop between batches. This also stops them within one that is very slow.
    pub fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    /// Whether one batch could take a large part of a call's time.
    pub fn may_be_slow(&self) -> bool {
        self.has_pattern_or_call || self.nodes.len() > MAX_QUICK_NODES
    }

    /// The values of each expression. Strings may come as dictionary arrays, and go as such.
    pub fn values(
        &self,
        column_at: &dyn Fn(u32) -> ArrayRef,
        rows: usize,
    ) -> Result<Vec<ArrayRef>> {
        self.run(column_at, rows)?.into_iter().map(Value::checked).collect()
    }

    /// The rows in which all the expressions are true.
    pub fn all_true(
        &self,
        column_at: &dyn Fn(u32) -> ArrayRef,
        rows: usize,
    ) -> Result<BooleanBuffer> {
        let all = logic::and(&self.run(column_at, rows)?, &DataType::Boolean, rows)?;
        let passed = all.rows_that_are(true)?;
        all.checked().map(|_| passed)
    }

    fn add<'a>(&mut self, expression: &'a Expression, known: &mut Known<'a>) -> Result<usize> {
        let is_call = expression.kind == ExpressionKind::Call;
        if let Some(&node) = is_call.then(|| known.calls.get(expression)).flatten() {
            return Ok(node);
        }
        let mut operands = Vec::new();
        for &column in &expression.columns {
            let add_column = || self.push(Operation::Column(column), Vec::new());
            operands.push(*known.columns.entry(column).or_insert_with(add_column));
        }
        let prepared = is_call.then(|| prepared(expression)).transpose()?.flatten();
        let varying = if prepared.is_some() { 1 } else { usize::MAX };
        for argument in expression.arguments.iter().take(varying) {
            operands.push(self.add(argument, known)?);
        }
        let operation = match expression.kind {
            ExpressionKind::Column => return operands.pop().ok_or_else(incomplete),
            ExpressionKind::Literal => Operation::Literal(literal(expression)?),
            ExpressionKind::And => Operation::Call(Function::Logic(logic::and), DataType::Boolean),
            ExpressionKind::Or => Operation::Call(Function::Logic(logic::or), DataType::Boolean),
            ExpressionKind::Call => prepared.map_or_else(|| call(expression), Ok)?,
            _ => Operation::Test(Test::compile(expression)?),
        };
        self.has_pattern_or_call |= is_call || expression.kind == ExpressionKind::Matches;
        let node = self.push(operation, operands);
        if is_call {
            known.calls.insert(expression, node);
        }
        Ok(node)
    }

    fn push(&mut self, operation: Operation, operands: Vec<usize>) -> usize {
        let node = self.nodes.len();
        for &operand in &operands {
            self.nodes[operand].last_user = self.nodes[operand].last_user.max(node);
        }
        self.nodes.push(Node { operation, operands, last_user: node });
        node
    }

    /// The values of each expression, with the rows in which it failed.
    pub fn run(&self, column_at: &dyn Fn(u32) -> ArrayRef, rows: usize) -> Result<Vec<Value>> {
        let mut values: Vec<Option<Value>> = Vec::with_capacity(self.nodes.len());
        let give_up_at = self.deadline.map(|end| end.max(Instant::now() + MAX_BATCH_TIME));
        for (index, node) in self.nodes.iter().enumerate() {
            if give_up_at.is_some_and(|end| Instant::now() > end) {
                return Err(Error::OutOfTime);
            }
            values.push(match &node.operation {
                Operation::Column(column) => Some(column_at(*column).into()),
                Operation::Literal(_) => None,
                Operation::Test(test) => {
                    Some(self.apply(node, &values, rows, test.is_strict(), |operands, _| {
                        test.apply(operands)
                    })?)
                }
                Operation::Call(function, kind) => Some(self.apply(
                    node,
                    &values,
                    rows,
                    function.is_strict(),
                    |operands, rows| function.apply(operands, kind, rows),
                )?),
                Operation::Prepared(function) => {
                    Some(self.apply(node, &values, rows, true, |operands, _| {
                        Ok(function(&operands[0].plain()?)?.failing(&operands[0].failed))
                    })?)
                }
            });
            for &operand in node.operands.iter().filter(|&&at| self.nodes[at].last_user == index) {
                values[operand] = None;
            }
        }
        self.results.iter().map(|&result| self.value_of(result, &values, rows)).collect()
    }

    /// An operation `is_strict` if it gives null for a null. If the only operand of such a one
    /// that is no literal is a dictionary array, it is applied once to each word.
    fn apply(
        &self,
        node: &Node,
        values: &[Option<Value>],
        rows: usize,
        is_strict: bool,
        operation: impl Fn(&[Value], usize) -> Result<Value>,
    ) -> Result<Value> {
        let mut varying = node.operands.iter().filter_map(|&at| values[at].as_ref());
        if let (true, Some(only), None) = (is_strict, varying.next(), varying.next())
            && let Some(words) = only.words().filter(|words| words.len() <= rows)
        {
            let operands = node.operands.iter().map(|&at| match values[at] {
                Some(_) => Ok(words.clone().into()),
                None => self.value_of(at, values, words.len()),
            });
            let of_words = operation(&operands.collect::<Result<Vec<_>>>()?, words.len())?;
            return Ok(only.with_words(of_words));
        }
        let operands = node.operands.iter().map(|&at| self.value_of(at, values, rows));
        operation(&operands.collect::<Result<Vec<_>>>()?, rows)
    }

    fn value_of(&self, node: usize, values: &[Option<Value>], rows: usize) -> Result<Value> {
        match &self.nodes[node].operation {
            Operation::Literal(one) => {
                Ok(take(one, &UInt32Array::from_value(0, rows), None)?.into())
            }
            _ => Ok(values[node].clone().expect("a value is kept until its last user")),
        }
    }
}

fn call(expression: &Expression) -> Result<Operation> {
    let name = expression.function.as_ref().ok_or_else(incomplete)?;
    let found = FUNCTIONS.iter().find(|(known, _)| known == name);
    let (_, function) =
        found.ok_or_else(|| Error::invalid(format!("there is no function {name}")))?;
    Ok(Operation::Call(*function, result_type(expression)?))
}

/// `None` unless the call's function is of this kind.
fn prepared(call: &Expression) -> Result<Option<Operation>> {
    let is_called = |&&(name, _): &&(&str, _)| call.function.as_deref() == Some(name);
    let Some((_, prepare)) = PREPARED_FUNCTIONS.iter().find(is_called) else { return Ok(None) };
    let (_, rest) = call.arguments.split_first().ok_or_else(incomplete)?;
    let literals = rest.iter().map(literal).collect::<Result<_>>()?;
    Ok(Some(Operation::Prepared(prepare(Parameters { literals, kind: result_type(call)? })?)))
}

fn literal(expression: &Expression) -> Result<ArrayRef> {
    Ok(read_batch(&expression.values)?.column(0).clone())
}

fn result_type(call: &Expression) -> Result<DataType> {
    let schema = try_schema_from_ipc_buffer(call.result_type.as_ref().ok_or_else(incomplete)?)?;
    Ok(schema.fields.first().ok_or_else(incomplete)?.data_type().clone())
}

fn incomplete() -> Error {
    Error::invalid("an expression lacks one of its parts")
}
