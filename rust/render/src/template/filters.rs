//! Jinja2's filters for text and numbers, its tests, and the functions of a chat template.

use minijinja::formatting::FormatStyle;
use minijinja::value::ValueKind;
use minijinja::{Environment, Value, functions, tests};

use super::python::{
    Arguments, Filter, Opaque, Outcome, Stop, add_filter, as_float, bind, check_length, expect_int, given,
    is_float, is_number, is_set, is_space, raises, unsupported,
};
use super::{clock, methods, operators, printing};
use crate::dict::Dict;

const FILTERS: &[(&str, Filter)] = &[
    ("tojson", printing::tojson),
    ("default", default),
    ("d", default),
    ("string", |value, _| string(value)),
    ("safe", |value, _| Ok(Value::from_safe_string(printing::str(value)?.into()))),
    ("escape", escape),
    ("e", escape),
    ("trim", |value, arguments| methods::strip(&string(value)?, arguments, true, true)),
    ("lower", |value, _| Ok(marked_as(value, printing::str(value)?.to_lowercase()))),
    ("upper", |value, _| Ok(marked_as(value, printing::str(value)?.to_uppercase()))),
    ("capitalize", |value, _| Ok(marked_as(value, methods::capitalize(&printing::str(value)?)?.to_string()))),
    ("title", title),
    ("replace", replace),
    ("indent", indent),
    ("format", |value, arguments| methods::formatted(FormatStyle::Printf, &printing::str(value)?, arguments)),
    ("int", int),
    ("float", float),
];

pub fn register(environment: &mut Environment) {
    for &(name, filter) in FILTERS {
        add_filter(environment, name.into(), filter);
    }
    environment.add_filter("abs", minijinja::filters::abs);

    environment.add_test("defined", tests::is_defined);
    environment.add_test("undefined", tests::is_undefined);
    environment.add_test("none", tests::is_none);
    environment.add_test("true", tests::is_true);
    environment.add_test("false", tests::is_false);
    environment.add_test("boolean", tests::is_boolean);
    environment.add_test("string", tests::is_string);
    environment.add_test("integer", Value::is_integer);
    environment.add_test("float", is_float);
    environment.add_test("number", is_number);
    environment.add_test("odd", |value: &Value| -> Outcome<bool> { Ok(expect_int(value)? % 2 != 0) });
    environment.add_test("even", |value: &Value| -> Outcome<bool> { Ok(expect_int(value)? % 2 == 0) });
    environment.add_test("divisibleby", tests::is_divisibleby);
    environment.add_test("mapping", |value: &Value| Dict::of(value).is_some());
    environment.add_test("sequence", is_sequence);
    environment
        .add_test("iterable", |value: &Value| is_sequence(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sameas", is_same);
    environment.add_test("callable", is_callable);
    for name in ["==", "eq", "equalto"] {
        environment.add_test(name, |left: &Value, right: &Value| left == right);
    }
    for name in ["!=", "ne"] {
        environment.add_test(name, |left: &Value, right: &Value| left != right);
    }

    environment.add_function("range", functions::range);
    environment.add_function("namespace", functions::namespace);
    environment.add_function("dict", dict);
    environment.add_function("strftime_now", clock::strftime_now);
    environment.add_function("raise_exception", || -> Outcome { Err(Stop::Refused("…".into()).into()) });
    environment.add_filter("_refuse", |words: String| -> Outcome { Err(Stop::Refused(words).into()) });
}

fn dict(Arguments(arguments): Arguments) -> Outcome {
    let mut dict = Dict::default();
    for argument in arguments {
        let entries = if argument.is_kwargs() { &operators::dict(argument) } else { argument };
        let entries =
            Dict::of(entries).ok_or_else(|| unsupported("a dict of anything but a dict and keywords"))?;
        dict.extend(entries.entries().iter().cloned());
    }
    Ok(dict.into())
}

/// Whatever has a length and takes an index, which an undefined value pretends to.
fn is_sequence(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Undefined)
        || Dict::of(value).is_some()
}

fn is_same(left: &Value, right: &Value) -> Outcome<bool> {
    match right.kind() {
        ValueKind::Bool | ValueKind::None => Ok(left.kind() == right.kind() && left == right),
        _ if left != right => Ok(false),
        _ => Err(unsupported("whether two equal values are one object")),
    }
}

fn is_callable(value: &Value) -> Outcome<bool> {
    match value.kind() {
        _ if value.is_undefined() || value.downcast_object_ref() == Some(&Opaque::Method) => Ok(true),
        ValueKind::Plain | ValueKind::Map if Dict::of(value).is_none() => {
            Err(unsupported("the test callable"))
        }
        _ => Ok(false),
    }
}

fn default(value: &Value, arguments: &[Value]) -> Outcome {
    let [default, if_false] = bind(arguments, ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || is_set(if_false) && !value.is_true();
    Ok(if is_missing { default.unwrap_or_else(|| "".into()) } else { value.clone() })
}

fn string(value: &Value) -> Outcome {
    Ok(if value.as_str().is_some() { value.clone() } else { printing::str(value)?.into() })
}

/// Keeps the mark of the `safe` filter.
fn marked_as(original: &Value, text: String) -> Value {
    if original.is_safe() { Value::from_safe_string(text) } else { text.into() }
}

pub fn escape(value: &Value, _: &[Value]) -> Outcome {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    let text = printing::str(value)?.into_owned();
    Ok(Value::from_safe_string(
        entities.iter().fold(text, |text, (sign, entity)| text.replace(*sign, entity)),
    ))
}

fn title(value: &Value, _: &[Value]) -> Outcome {
    let mut titled = String::new();
    for word in printing::str(value)?.split_inclusive(|letter| is_space(letter) || "-({[<".contains(letter)) {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        titled.extend([first.to_uppercase(), rest.to_lowercase()]);
    }
    Ok(titled.into())
}

fn replace(value: &Value, arguments: &[Value]) -> Outcome {
    let [Some(old), Some(new), count] = bind(arguments, ["old", "new", "count"])? else {
        return Err(raises("replace takes two strings"));
    };
    methods::replace(&printing::str(value)?, &printing::str(&old)?, &printing::str(&new)?, given(&count))
}

fn indent(value: &Value, arguments: &[Value]) -> Outcome {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let text = value.as_str().ok_or_else(|| unsupported("indenting anything but a string"))?;
    let margin = match &width.unwrap_or_else(|| 4.into()) {
        margin if let Some(text) = margin.as_str() => text.to_owned(),
        width => {
            let width = expect_int(width)?.max(0) as usize;
            check_length(width)?;
            " ".repeat(width)
        }
    };
    let (first, blank) = (is_set(first), is_set(blank));
    let mut indented = String::new();
    for (number, line) in methods::lines(&format!("{text}\n")).into_iter().enumerate() {
        let has_margin = if number == 0 { first } else { blank || !line.is_empty() };
        indented.extend([if number == 0 { "" } else { "\n" }, if has_margin { &margin } else { "" }, line]);
        check_length(indented.len())?;
    }
    Ok(marked_as(value, indented))
}

/// None where Jinja2 takes the filter's default.
fn to_float(value: &Value) -> Outcome<Option<f64>> {
    match value.as_str().map(str::trim) {
        Some(text) if !text.is_ascii() || text.contains('_') => Err(unsupported("reading this as a number")),
        Some(text) => Ok(text.parse().ok()),
        None if value.is_undefined() => Err(raises("a value is undefined")),
        None => is_number(value).then(|| as_float(value)).transpose(),
    }
}

fn float(value: &Value, arguments: &[Value]) -> Outcome {
    let [default] = bind(arguments, ["default"])?;
    Ok(to_float(value)?.map(Value::from).or(default).unwrap_or_else(|| 0.0.into()))
}

fn int(value: &Value, arguments: &[Value]) -> Outcome {
    let [default] = bind(arguments, ["default"])?;
    match to_float(value)? {
        _ if value.is_integer() => Ok(value.clone()),
        None => Ok(default.unwrap_or_else(|| 0.into())),
        Some(number) if number.abs() < 1e15 => Ok((number as i64).into()),
        Some(_) => Err(unsupported("making so large a number an integer")),
    }
}
