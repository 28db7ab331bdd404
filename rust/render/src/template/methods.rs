//! The methods of Python's strings and dictionaries, as filters: `text.split(x)` is `text|_split(x)`.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python::{
    Filter, Outcome, add_filter, bind, check_length, expect_int, expect_str, given, is_space, list, raises,
    unsupported,
};
use crate::dict::Dict;

const METHODS: &[(&str, Filter)] = &[
    ("get", get),
    ("items", |dict, _| view(dict, |(key, value)| Tuple::from([key.clone(), value.clone()]).into())),
    ("keys", |dict, _| view(dict, |entry| entry.0.clone())),
    ("values", |dict, _| view(dict, |entry| entry.1.clone())),
    ("strip", |text, arguments| strip(text, arguments, true, true)),
    ("lstrip", |text, arguments| strip(text, arguments, true, false)),
    ("rstrip", |text, arguments| strip(text, arguments, false, true)),
    ("startswith", |text, arguments| has_affix(text, arguments, |text, affix| text.starts_with(affix))),
    ("endswith", |text, arguments| has_affix(text, arguments, |text, affix| text.ends_with(affix))),
    ("removeprefix", |text, arguments| {
        search(text, arguments, |text, affix| text.strip_prefix(affix).unwrap_or(text).into())
    }),
    ("removesuffix", |text, arguments| {
        search(text, arguments, |text, affix| text.strip_suffix(affix).unwrap_or(text).into())
    }),
    ("find", |text, arguments| search(text, arguments, |text, part| position(text, text.find(part)))),
    ("rfind", |text, arguments| search(text, arguments, |text, part| position(text, text.rfind(part)))),
    ("count", count),
    ("split", |text, arguments| split(text, arguments, false)),
    ("rsplit", |text, arguments| split(text, arguments, true)),
    ("splitlines", |text, arguments| {
        let [] = bind(arguments, [])?;
        Ok(lines(plain(text)?).into_iter().map(Value::from).collect())
    }),
    ("replace", |text, arguments| {
        let [Some(old), Some(new), count] = bind(arguments, ["", "", "count"])? else {
            return Err(raises("replace takes two strings"));
        };
        replace(plain(text)?, expect_str(&old)?, expect_str(&new)?, count.as_ref())
    }),
    ("join", |separator, arguments| {
        let [items] = bind(arguments, [""])?;
        let items = list(&items.unwrap_or_default())?;
        join(plain(separator)?, &items.iter().map(expect_str).collect::<Outcome<Vec<_>>>()?)
    }),
    ("format", |text, arguments| formatted(FormatStyle::StrFormat, plain(text)?, arguments)),
    ("lower", |text, _| Ok(plain(text)?.to_lowercase().into())),
    ("upper", |text, _| Ok(plain(text)?.to_uppercase().into())),
    ("capitalize", |text, _| capitalize(plain(text)?)),
    ("title", |text, _| {
        let words = ascii(plain(text)?)?.split_inclusive(|letter: char| !letter.is_ascii_alphabetic());
        Ok(words.map(|word| word[..1].to_uppercase() + &word[1..].to_lowercase()).collect::<String>().into())
    }),
    ("isspace", |text, _| Ok(consists_of(plain(text)?, is_space))),
    ("isdigit", |text, _| Ok(consists_of(ascii(plain(text)?)?, |letter| letter.is_ascii_digit()))),
];

pub fn register(environment: &mut Environment) {
    for &(name, method) in METHODS {
        add_filter(environment, format!("_{name}"), method);
    }
    environment.add_filter("_unknown_method", |name: &str| -> Outcome {
        Err(Error::new(ErrorKind::UnknownMethod, format!("the method {name}")))
    });
}

pub fn is_known(name: &str) -> bool {
    METHODS.iter().any(|method| method.0 == name)
}

/// A string that the `safe` filter has marked escapes the arguments of its methods.
fn plain(value: &Value) -> Outcome<&str> {
    if value.is_safe() { Err(unsupported("a method of a safe string")) } else { expect_str(value) }
}

/// For the methods whose Unicode rules Rust does not have.
fn ascii(text: &str) -> Outcome<&str> {
    text.is_ascii().then_some(text).ok_or_else(|| unsupported("this method on text that is not ASCII"))
}

fn consists_of(text: &str, is_wanted: impl Fn(char) -> bool) -> Value {
    (!text.is_empty() && text.chars().all(is_wanted)).into()
}

fn expect_dict(value: &Value) -> Outcome<&Dict> {
    Dict::of(value).ok_or_else(|| raises("a value is not an object"))
}

fn get(dict: &Value, arguments: &[Value]) -> Outcome {
    let [key, default] = bind(arguments, ["", ""])?;
    let found = expect_dict(dict)?.find(&key.unwrap_or_default()).cloned();
    Ok(found.or(default).unwrap_or_else(|| ().into()))
}

fn view(dict: &Value, part: fn(&(Value, Value)) -> Value) -> Outcome {
    let items: Vec<_> = expect_dict(dict)?.entries().iter().map(part).collect();
    Ok(Value::make_object_iterable(items, |items| Box::new(items.iter().cloned())))
}

pub fn strip(value: &Value, arguments: &[Value], at_start: bool, at_end: bool) -> Outcome {
    let [letters] = bind(arguments, ["chars"])?;
    let letters = given(&letters).map(expect_str).transpose()?;
    let is_stripped = |letter| letters.map_or_else(|| is_space(letter), |letters| letters.contains(letter));
    let whole = expect_str(value)?;
    let text = if at_start { whole.trim_start_matches(is_stripped) } else { whole };
    let text = if at_end { text.trim_end_matches(is_stripped) } else { text };
    Ok(match text {
        _ if text.len() == whole.len() => value.clone(),
        _ if value.is_safe() => Value::from_safe_string(text.into()),
        _ => text.into(),
    })
}

fn has_affix(text: &Value, arguments: &[Value], has: fn(&str, &str) -> bool) -> Outcome {
    let text = expect_str(text)?;
    match arguments {
        [affixes] if affixes.is_tuple() => {
            let found = affixes.try_iter()?.map(|affix| Ok(has(text, expect_str(&affix)?)));
            Ok(found.collect::<Outcome<Vec<_>>>()?.contains(&true).into())
        }
        [affix] => Ok(has(text, expect_str(affix)?).into()),
        _ => Err(unsupported("a range in startswith or endswith")),
    }
}

fn search(text: &Value, arguments: &[Value], find: fn(&str, &str) -> Value) -> Outcome {
    let [part] = bind(arguments, [""])?;
    Ok(find(plain(text)?, expect_str(&part.unwrap_or_default())?))
}

/// Python counts characters, not bytes.
fn position(text: &str, offset: Option<usize>) -> Value {
    offset.map_or(Value::from(-1), |offset| text[..offset].chars().count().into())
}

fn count(value: &Value, arguments: &[Value]) -> Outcome {
    match arguments {
        [wanted] if value.kind() == ValueKind::Seq => {
            Ok(value.try_iter()?.filter(|item| item == wanted).count().into())
        }
        _ => search(value, arguments, |text, part| text.matches(part).count().into()),
    }
}

/// A negative count means all.
fn at_most(count: Option<&Value>) -> Outcome<usize> {
    Ok(count.map(expect_int).transpose()?.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX))
}

fn split(value: &Value, arguments: &[Value], from_end: bool) -> Outcome {
    let [separator, splits] = bind(arguments, ["sep", "maxsplit"])?;
    let (text, most) = (plain(value)?, at_most(splits.as_ref())?.saturating_add(1));
    let part = |part: &str| if part.len() == text.len() { value.clone() } else { part.into() };
    let parts: Vec<_> = match given(&separator).map(expect_str).transpose()? {
        Some("") => return Err(raises("a separator is empty")),
        Some(separator) if from_end => {
            text.rsplitn(most, separator).map(part).collect::<Vec<_>>().into_iter().rev().collect()
        }
        // `contains` is several times faster than the search of `splitn`, and mostly the answer is no.
        Some(separator) if !text.contains(separator) => vec![value.clone()],
        Some(separator) => text.splitn(most, separator).map(part).collect(),
        None if most == usize::MAX => {
            text.split(is_space).filter(|word| !word.is_empty()).map(part).collect()
        }
        None => return Err(unsupported("a limited split at white space")),
    };
    Ok(Value::from_object(parts))
}

/// `str.splitlines`.
pub fn lines(mut text: &str) -> Vec<&str> {
    let ends_line =
        |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (line, rest) = text.split_at(text.find(ends_line).unwrap_or(text.len()));
        lines.push(line);
        text = rest.strip_prefix("\r\n").or_else(|| rest.strip_prefix(ends_line)).unwrap_or_default();
    }
    lines
}

pub fn replace(text: &str, old: &str, new: &str, count: Option<&Value>) -> Outcome {
    let count = at_most(count)?;
    if !text.contains(old) {
        return Ok(text.into());
    }
    check_length(text.matches(old).take(count).count().saturating_mul(new.len()))?;
    Ok(text.replacen(old, new, count).into())
}

pub fn join<T: std::borrow::Borrow<str>>(separator: &str, parts: &[T]) -> Outcome {
    check_length(parts.iter().map(|part| part.borrow().len() + separator.len()).sum())?;
    Ok(parts.join(separator).into())
}

/// minijinja formats strings and integers as Python does.
pub fn formatted(style: FormatStyle, text: &str, arguments: &[Value]) -> Outcome {
    if !arguments.iter().all(|argument| argument.is_integer() || argument.as_str().is_some())
        || text.contains("!r")
        || text.contains("%r")
    {
        return Err(unsupported("formatting anything but strings and integers"));
    }
    format(style, text, arguments).map(Value::from)
}

pub fn capitalize(text: &str) -> Outcome {
    let Some(first) = text.chars().next() else { return Ok(text.into()) };
    // A few letters have a title case that is not their upper case.
    if !first.is_ascii() && (first.to_lowercase().ne([first]) || first.to_uppercase().ne([first])) {
        return Err(unsupported("capitalizing a letter that is not ASCII"));
    }
    let lower = text.to_lowercase();
    Ok(format!("{}{}", first.to_ascii_uppercase(), &lower[first.len_utf8()..]).into())
}
