//! Reads a request's fields, and names the one that is wrong.

use std::fmt::{self, Display};

use minijinja::Value;

use crate::dict::Dict;
use crate::error::{Error, Result};

/// A place in a request, and the value there. Null reads as absent.
#[derive(Clone, Copy)]
pub struct Field<'value, 'path> {
    value: Option<&'value Value>,
    step: Step,
    parent: Option<&'path Field<'value, 'path>>,
}

#[derive(Clone, Copy)]
enum Step {
    Body,
    /// Static, so that a client's own keys never reach a message.
    Key(&'static str),
    Index(usize),
}

impl<'value> Field<'value, '_> {
    pub fn body(value: &'value Value) -> Self {
        Field { value: Some(value), step: Step::Body, parent: None }
    }

    /// Another value, whose faults are reported at this place.
    pub fn holding(self, value: &'value Value) -> Self {
        Field { value: Some(value), ..self }
    }

    pub fn get(&self, key: &'static str) -> Field<'value, '_> {
        let value = self.value.and_then(Dict::of).and_then(|dict| dict.given(key));
        Field { value, step: Step::Key(key), parent: Some(self) }
    }

    pub fn item(&self, index: usize, value: &'value Value) -> Field<'value, '_> {
        Field { value: Some(value), step: Step::Index(index), parent: Some(self) }
    }

    /// None for an absent list.
    pub fn items(&self) -> Result<impl ExactSizeIterator<Item = Field<'value, '_>>> {
        let items = self.read("a list", Value::downcast_object_ref::<Vec<Value>>)?;
        let items = items.map_or(&[][..], Vec::as_slice);
        Ok(items.iter().enumerate().map(|(index, value)| self.item(index, value)))
    }

    pub fn value(&self) -> Option<&'value Value> {
        self.value
    }

    pub fn value_or_null(&self) -> Value {
        self.value.cloned().unwrap_or_else(|| ().into())
    }

    pub fn is_given(&self) -> bool {
        self.value.is_some()
    }

    /// Python's truth: not null, false, zero or empty.
    pub fn is_true(&self) -> bool {
        self.value.is_some_and(Value::is_true)
    }

    pub fn is_list(&self) -> bool {
        self.value.is_some_and(|value| value.downcast_object_ref::<Vec<Value>>().is_some())
    }

    pub fn as_str(&self) -> Option<&'value str> {
        self.value.and_then(Value::as_str)
    }

    pub fn str(&self) -> Result<Option<&'value str>> {
        self.read("a string", Value::as_str)
    }

    pub fn required_str(&self) -> Result<&'value str> {
        self.str()?.ok_or_else(|| self.invalid("is required"))
    }

    /// A string as a value, which shares its text with the request.
    pub fn text(&self) -> Result<Option<Value>> {
        Ok(self.str()?.and(self.value).cloned())
    }

    pub fn required_text(&self) -> Result<Value> {
        self.text()?.ok_or_else(|| self.invalid("is required"))
    }

    pub fn dict(&self) -> Result<Option<&'value Dict>> {
        self.read("an object", Dict::of)
    }

    pub fn required_dict(&self) -> Result<&'value Dict> {
        self.dict()?.ok_or_else(|| self.invalid("is required"))
    }

    /// Engines read their requests with pydantic, which also takes 1, "yes" and the like.
    pub fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", |value| match value.as_str().map(str::to_ascii_lowercase).as_deref() {
            Some("1" | "true" | "t" | "yes" | "y" | "on") => Some(true),
            Some("0" | "false" | "f" | "no" | "n" | "off") => Some(false),
            Some(_) => None,
            None => value.as_i64().filter(|number| matches!(number, 0 | 1)).map(|number| number == 1),
        })
    }

    pub fn integer(&self) -> Result<Option<i64>> {
        self.read("an integer", |value| {
            value.as_str().map_or_else(|| value.as_i64(), |text| text.parse().ok())
        })
    }

    pub fn invalid(&self, fault: impl Display) -> Error {
        Error::Invalid(format!("{self}: {fault}"))
    }

    pub fn declined(&self, reason: impl Display) -> Error {
        Error::Declined(format!("{self}: {reason}"))
    }

    fn read<T>(&self, expected: &str, convert: impl FnOnce(&'value Value) -> Option<T>) -> Result<Option<T>> {
        let convert = |value| convert(value).ok_or_else(|| self.invalid(format_args!("expected {expected}")));
        self.value.map(convert).transpose()
    }
}

impl Display for Field<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parent = self.parent.filter(|parent| !matches!(parent.step, Step::Body));
        match (parent, self.step) {
            (_, Step::Body) => f.write_str("body"),
            (None, Step::Key(key)) => f.write_str(key),
            (Some(parent), Step::Key(key)) => write!(f, "{parent}.{key}"),
            (None, Step::Index(index)) => write!(f, "[{index}]"),
            (Some(parent), Step::Index(index)) => write!(f, "{parent}[{index}]"),
        }
    }
}
