//! Python's operators, as the filters that a translated template calls in their place.

use std::borrow::Cow;
use std::cmp::Ordering;

use minijinja::value::{DynObject, Tuple, ValueKind};
use minijinja::{Environment, Value};

use super::filters::escape;
use super::printing;
use super::python::{
    Generator, Opaque, Outcome, as_float, check_length, compare, expect_str, is_float, is_number, list,
    raises, unsupported,
};
use crate::dict::Dict;

const DICT_METHODS: &str = "copy fromkeys get items keys values";
/// The sandbox hides these, and with them a key of the same name.
const HIDDEN_DICT_METHODS: &str = "clear pop popitem setdefault update";
const LIST_METHODS: &str = "copy count index";
const STR_METHODS: &str = "capitalize casefold center count encode endswith expandtabs find format format_map \
    index isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle \
    isupper join ljust lower lstrip maketrans partition removeprefix removesuffix replace rfind rindex rjust \
    rpartition rsplit rstrip split splitlines startswith strip swapcase title translate upper zfill";

pub fn register(environment: &mut Environment) {
    environment.add_filter("_add", add);
    environment.add_filter("_concat", concat);
    environment.add_filter("_attribute", attribute);
    environment.add_filter("_item", item);
    environment.add_filter("_dict", dict);
    environment.add_filter("_iterated", iterated);
    environment.add_filter("_sliceable", sliceable);
    environment.add_filter("_sliced", sliced);
    environment.add_filter("_passed", |argument: Value| {
        if argument.is_undefined() { Value::from_object(Opaque::UndefinedArgument) } else { argument }
    });
    environment.add_filter("_received", |argument: Value| {
        if argument.downcast_object_ref() == Some(&Opaque::UndefinedArgument) {
            Value::UNDEFINED
        } else {
            argument
        }
    });

    environment.add_test("in", is_in);
    for (names, holds) in [
        (&["<", "lt", "lessthan"][..], Ordering::is_lt as fn(Ordering) -> bool),
        (&["<=", "le"], Ordering::is_le),
        (&[">", "gt", "greaterthan"], Ordering::is_gt),
        (&[">=", "ge"], Ordering::is_ge),
    ] {
        for &name in names {
            environment.add_test(name, move |left: &Value, right: &Value| -> Outcome<bool> {
                Ok(compare(left, right)?.is_some_and(holds))
            });
        }
    }
}

/// Whether Jinja2 may find a method under this name, instead of a key or of nothing.
pub fn may_be_method(name: &str) -> bool {
    [DICT_METHODS, HIDDEN_DICT_METHODS, STR_METHODS].iter().any(|names| is_among(name, names))
}

fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

/// `a + b + c` in one step, since most templates build their text so.
fn add(terms: &[Value]) -> Outcome {
    if terms.iter().all(|term| term.kind() == ValueKind::String && !term.is_safe()) {
        return concat(terms);
    }
    terms[1..].iter().try_fold(terms[0].clone(), |left, right| match (left.kind(), right.kind()) {
        // What the `safe` filter has marked escapes the text that is added to it.
        (ValueKind::String, ValueKind::String) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", escape(&left, &[])?, escape(right, &[])?)))
        }
        (ValueKind::String, ValueKind::String) => concat(&[left, right.clone()]),
        (ValueKind::Seq, ValueKind::Seq) if left.is_tuple() == right.is_tuple() => {
            let mut items = list(&left)?;
            items.extend(right.try_iter()?);
            Ok(if left.is_tuple() { Tuple::from(items).into() } else { Value::from_object(items) })
        }
        _ if !is_number(&left) || !is_number(right) => Err(raises("two values cannot be added")),
        _ if is_float(&left) || is_float(right) => Ok((as_float(&left)? + as_float(right)?).into()),
        _ => {
            let sum = i128::try_from(left)?.checked_add(right.clone().try_into()?);
            let sum = sum.ok_or_else(|| unsupported("an integer of more than 128 bits"))?;
            Ok(i64::try_from(sum).map_or_else(|_| sum.into(), Value::from))
        }
    })
}

/// `a ~ b ~ c`.
fn concat(terms: &[Value]) -> Outcome {
    let length = terms.iter().filter_map(Value::as_str).map(str::len).sum();
    check_length(length)?;
    let mut text = String::with_capacity(length);
    for term in terms {
        text.push_str(&printing::str(term)?);
    }
    Ok(text.into())
}

/// `value.name`: a method first, then a key.
fn attribute(value: &Value, name: &str) -> Outcome {
    method(value, name).map_or_else(|| value.get_attr(name), Ok)
}

/// `value[key]`: a key first, then a method.
pub fn item(value: &Value, key: &Value) -> Outcome {
    let found = value.get_item(key)?;
    Ok(key.as_str().filter(|_| found.is_undefined()).and_then(|name| method(value, name)).unwrap_or(found))
}

fn method(value: &Value, name: &str) -> Option<Value> {
    let methods = match value.kind() {
        ValueKind::String => STR_METHODS,
        ValueKind::Seq => LIST_METHODS,
        _ if Dict::of(value).is_none() => return None,
        _ if is_among(name, HIDDEN_DICT_METHODS) => return Some(Value::UNDEFINED),
        _ => DICT_METHODS,
    };
    is_among(name, methods).then(|| Value::from_object(Opaque::Method))
}

/// Makes a literal a `Dict`, which is how the filters tell it from a namespace or a loop.
pub fn dict(map: &Value) -> Value {
    map.as_object().and_then(DynObject::try_iter_pairs).into_iter().flatten().collect::<Dict>().into()
}

/// minijinja loops over `none`, and cannot tell the last letter of a string or item of a generator.
fn iterated(value: Value) -> Outcome {
    if !value.is_undefined() && value.as_object().is_none() || Generator::is(&value) {
        return list(&value).map(Value::from_object);
    }
    Ok(value)
}

fn sliceable(value: Value) -> Outcome {
    match value.kind() {
        ValueKind::String | ValueKind::Seq => Ok(value),
        ValueKind::Iterable if !Generator::is(&value) => Err(unsupported("a slice of a range or a view")),
        _ => Err(raises("a value cannot be sliced")),
    }
}

/// minijinja's slices are lazy, and find an item by counting up to it.
fn sliced(slice: Value) -> Outcome {
    if slice.kind() == ValueKind::Iterable { list(&slice).map(Value::from_object) } else { Ok(slice) }
}

fn is_in(state: &minijinja::State, needle: &Value, container: &Value) -> Outcome<bool> {
    if let Some(text) = container.as_str() {
        state.consume_fuel(text.len() as u64 / 64)?;
        return Ok(text.contains(expect_str(needle)?));
    }
    if let Some(dict) = Dict::of(container) {
        let is_hashable = needle.is_tuple() || !matches!(needle.kind(), ValueKind::Seq | ValueKind::Map);
        return is_hashable
            .then(|| dict.find(needle).is_some())
            .ok_or_else(|| raises("a list or object is no key"));
    }
    let items = match container.downcast_object_ref::<Vec<Value>>() {
        Some(items) => Cow::from(items),
        None => list(container)?.into(),
    };
    state.consume_fuel(items.len() as u64)?;
    Ok(items.contains(needle))
}
