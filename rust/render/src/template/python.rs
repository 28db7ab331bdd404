//! The parts of Python's data model that the filters share.

use std::cmp::Ordering;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::value::{ArgType, Enumerator, Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::MAX_TEXT_BYTES;

pub type Outcome<T = Value> = Result<T, Error>;
/// Takes the value that is filtered, then the arguments.
pub type Filter = fn(&Value, &[Value]) -> Outcome;

pub fn add_filter(environment: &mut Environment, name: String, filter: Filter) {
    environment.add_filter(name, move |all: Arguments| filter(&all.0[0], &all.0[1..]));
}

/// All the arguments of a call. Keyword arguments are one value at the end.
pub struct Arguments<'a>(pub &'a [Value]);

impl<'a> ArgType<'a> for Arguments<'_> {
    type Output = Arguments<'a>;

    fn from_value(value: Option<&'a Value>) -> Outcome<Self::Output> {
        Ok(Arguments(value.map_or_default(std::slice::from_ref)))
    }

    fn from_state_and_values(
        _: Option<&'a State>,
        values: &'a [Value],
        offset: usize,
    ) -> Outcome<(Self::Output, usize)> {
        Self::from_state_and_values_mut(None, values, offset)
    }

    fn from_state_and_values_mut(
        _: Option<&State>,
        values: &'a [Value],
        offset: usize,
    ) -> Outcome<(Self::Output, usize)> {
        let rest = values.get(offset..).unwrap_or_default();
        Ok((Arguments(rest), rest.len()))
    }
}

/// Why a filter stopped the template.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    /// The template called `raise_exception`.
    #[error("{0}")]
    Refused(String),
    /// Python raises an exception here.
    #[error("{0}")]
    Raises(&'static str),
    /// Python may have a result here, but we do not know it.
    #[error("{0}")]
    Unsupported(&'static str),
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        Self::from(ErrorKind::InvalidOperation).with_source(stop)
    }
}

pub fn raises(cause: &'static str) -> Error {
    Stop::Raises(cause).into()
}

pub fn unsupported(what: &'static str) -> Error {
    Stop::Unsupported(what).into()
}

/// Call it before making a text whose length a request can multiply.
pub fn check_length(bytes: usize) -> Outcome<()> {
    (bytes <= MAX_TEXT_BYTES).ok_or_else(|| ErrorKind::OutOfFuel.into())
}

/// Sorts positional and keyword arguments into the parameters `names`.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Outcome<[Option<Value>; N]> {
    let (positional, keywords) = match arguments {
        [positional @ .., last] if last.is_kwargs() => (positional, Some(Kwargs::try_from(last.clone())?)),
        _ => (arguments, None),
    };
    let unknown = || unsupported("an argument of a filter or method");
    if positional.len() > N {
        return Err(unknown());
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned());
    if let Some(keywords) = keywords {
        for keyword in keywords.args() {
            let index = names.iter().position(|&name| name == keyword).ok_or_else(unknown)?;
            bound[index] = Some(keywords.peek(keyword)?);
        }
    }
    Ok(bound)
}

/// An argument whose default is `None`.
#[expect(clippy::ref_option, reason = "it borrows from what `bind` returns")]
pub fn given(argument: &Option<Value>) -> Option<&Value> {
    argument.as_ref().filter(|value| !value.is_none())
}

pub fn is_set(flag: Option<Value>) -> bool {
    flag.is_some_and(|value| value.is_true())
}

pub fn expect_str(value: &Value) -> Outcome<&str> {
    value.as_str().ok_or_else(|| raises("a value is not a string"))
}

pub fn expect_int(value: &Value) -> Outcome<i64> {
    match value.as_i64() {
        Some(number) if !is_float(value) => Ok(number),
        _ => Err(unsupported("this value in place of an integer")),
    }
}

pub fn is_float(value: &Value) -> bool {
    value.is_number() && !value.is_integer()
}

/// In Python a bool is one.
pub fn is_number(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
}

/// `str.isspace`, which adds the four ASCII separators to Unicode's white space.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

/// `list(value)`.
pub fn list(value: &Value) -> Outcome<Vec<Value>> {
    match value.try_iter() {
        Ok(items) if !value.is_none() => items.checked().collect(),
        _ => Err(raises("a value is not iterable")),
    }
}

/// None if either is NaN.
pub fn compare(left: &Value, right: &Value) -> Outcome<Option<Ordering>> {
    match (left.kind(), right.kind()) {
        (ValueKind::String, ValueKind::String) => Ok(Some(left.cmp(right))),
        _ if left.is_integer() && right.is_integer() => Ok(Some(left.cmp(right))),
        _ if is_number(left) && is_number(right) => Ok(as_float(left)?.partial_cmp(&as_float(right)?)),
        (ValueKind::Seq | ValueKind::Iterable, _) => Err(unsupported("the order of lists")),
        _ => Err(raises("two values cannot be compared")),
    }
}

pub fn as_float(number: &Value) -> Outcome<f64> {
    if is_float(number) { f64::try_from(number.clone()) } else { Ok(i128::try_from(number.clone())? as f64) }
}

/// What `map`, `select` and their like return. It is true even if empty, has no length, and runs once.
#[derive(Debug)]
pub struct Generator {
    items: Vec<Value>,
    next: AtomicUsize,
}

impl Generator {
    pub fn over(items: Vec<Value>) -> Value {
        Value::from_object(Self { items, next: AtomicUsize::new(0) })
    }

    pub fn is(value: &Value) -> bool {
        value.downcast_object_ref::<Self>().is_some()
    }
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn get_value(self: &Arc<Self>, _: &Value) -> Option<Value> {
        Some(Value::UNDEFINED)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let this = self.clone();
        Enumerator::Iter(Box::new(std::iter::from_fn(move || {
            this.items.get(this.next.fetch_add(1, Relaxed)).cloned()
        })))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

/// A value that a template can test for, but not print.
#[derive(Debug, PartialEq, Eq)]
pub enum Opaque {
    /// What `schema.items` is, and also `schema['items']` where that key is missing.
    Method,
    /// An undefined argument on its way into a macro, where minijinja would use the default instead.
    UndefinedArgument,
}

impl Object for Opaque {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}
