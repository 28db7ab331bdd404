//! JSON to template values, with the results of Python's `json.loads`.

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use minijinja::{ErrorKind, Value};

use crate::dict::Dict;

pub const MAX_BYTES: usize = 64 << 20;
pub const MAX_DEPTH: usize = 128;
/// A value takes up to fifty times more memory than its JSON, so `MAX_BYTES` alone would not do.
pub const MAX_VALUES: usize = 4 << 20;

#[derive(Debug)]
pub enum Fault {
    Syntax(JiterError),
    TooDeep,
    TooManyValues,
}

impl Fault {
    /// Python reads half a surrogate pair and has other limits.
    pub fn is_one_in_python_too(&self) -> bool {
        use JsonErrorType::{LoneLeadingSurrogateInHexEscape, NumberOutOfRange, UnexpectedEndOfHexEscape};
        matches!(self, Self::Syntax(error) if !matches!(
            error.error_type,
            JiterErrorType::JsonError(
                LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape | NumberOutOfRange
            )
        ))
    }
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Takes the values that it makes from `budget`.
pub fn parse(json: &[u8], budget: &mut usize) -> Result<Value, Fault> {
    let mut reader = Jiter::new(json).with_allow_inf_nan();
    let next = reader.peek()?;
    let value = read(&mut reader, next, 0, budget)?;
    reader.finish()?;
    Ok(value)
}

fn read(reader: &mut Jiter, next: Peek, depth: usize, budget: &mut usize) -> Result<Value, Fault> {
    *budget = budget.checked_sub(1).ok_or(Fault::TooManyValues)?;
    Ok(match next {
        Peek::String => reader.known_str()?.into(),
        Peek::Null => reader.known_null()?.into(),
        Peek::True | Peek::False => reader.known_bool(next)?.into(),
        Peek::Array | Peek::Object if depth == MAX_DEPTH => return Err(Fault::TooDeep),
        Peek::Array => {
            let mut items = Vec::new();
            let mut next = reader.known_array()?;
            while let Some(item) = next {
                items.push(read(reader, item, depth + 1, budget)?);
                next = reader.array_step()?;
            }
            Value::from_object(items)
        }
        Peek::Object => {
            let mut dict = Dict::default();
            let mut next = reader.known_object()?.map(Value::from);
            while let Some(key) = next {
                let value = reader.peek()?;
                dict.insert(key, read(reader, value, depth + 1, budget)?);
                next = reader.next_key()?.map(Value::from);
            }
            dict.into()
        }
        _ => number(&String::from_utf8_lossy(reader.known_number_bytes(next)?)),
    })
}

/// `text` is a JSON number.
pub fn number(text: &str) -> Value {
    if let Ok(small) = text.parse::<i64>() {
        return small.into();
    }
    let is_integer = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    let value = if is_integer {
        text.parse::<i128>().ok().map(Value::from)
    } else {
        text.parse::<f64>().ok().map(Value::from)
    };
    // This value stops a template that reads it, and no other.
    value.unwrap_or_else(|| minijinja::Error::from(ErrorKind::BadSerialization).into())
}
