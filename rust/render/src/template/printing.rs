//! Python's `str`, `repr` and `json.dumps`.

use std::borrow::Cow;
use std::fmt::Write;

use icu_properties::CodePointMapData;
use icu_properties::props::{GeneralCategory, GeneralCategoryGroup};
use jiter::{CustomFormat, JsonWriter};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::python::{
    Outcome, as_float, bind, check_length, expect_int, expect_str, given, is_float, is_set, list, raises,
    unsupported,
};
use crate::dict::Dict;
use crate::json::MAX_DEPTH;

pub fn str(value: &Value) -> Outcome<Cow<'_, str>> {
    if let Some(text) = value.as_str() {
        return Ok(text.into());
    }
    let mut text = String::new();
    if !value.is_undefined() {
        repr(value, 0, &mut text)?;
    }
    Ok(text.into())
}

fn check_size(depth: usize, bytes: usize) -> Outcome<()> {
    check_length(bytes)?;
    (depth <= 2 * MAX_DEPTH).ok_or_else(|| unsupported("printing a value that is nested so deeply"))
}

fn repr(value: &Value, depth: usize, out: &mut String) -> Outcome<()> {
    check_size(depth, out.len())?;
    match value.kind() {
        ValueKind::String if !value.is_safe() => quote(expect_str(value)?, out)?,
        ValueKind::Number if is_float(value) => out.push_str(&float(as_float(value)?)),
        ValueKind::Number | ValueKind::Bool | ValueKind::None => write!(out, "{value}")?,
        ValueKind::Undefined => out.push_str("Undefined"),
        ValueKind::Seq => {
            let items = list(value)?;
            out.push(if value.is_tuple() { '(' } else { '[' });
            for (index, item) in items.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { ", " });
                repr(item, depth + 1, out)?;
            }
            out.push_str(match (value.is_tuple(), items.len()) {
                (true, 1) => ",)",
                (true, _) => ")",
                (false, _) => "]",
            });
        }
        _ if let Some(dict) = Dict::of(value) => {
            out.push('{');
            for (index, (key, item)) in dict.entries().iter().enumerate() {
                out.push_str(if index == 0 { "" } else { ", " });
                repr(key, depth + 1, out)?;
                out.push_str(": ");
                repr(item, depth + 1, out)?;
            }
            out.push('}');
        }
        _ => return Err(unsupported("printing a value that is not plain data")),
    }
    Ok(())
}

fn quote(text: &str, out: &mut String) -> std::fmt::Result {
    let mark = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let unprintable = GeneralCategoryGroup::Other.union(GeneralCategoryGroup::Separator);
    out.push(mark);
    for letter in text.chars() {
        match letter {
            _ if letter == mark || letter == '\\' => out.extend(['\\', letter]),
            ' '..='~' => out.push(letter),
            '\t' | '\n' | '\r' => out.extend(letter.escape_default()),
            _ if !unprintable.contains(CodePointMapData::<GeneralCategory>::new().get(letter)) => {
                out.push(letter)
            }
            ..='\u{ff}' => write!(out, "\\x{:02x}", u32::from(letter))?,
            '\u{100}'..='\u{ffff}' => write!(out, "\\u{:04x}", u32::from(letter))?,
            _ => write!(out, "\\U{:08x}", u32::from(letter))?,
        }
    }
    out.push(mark);
    Ok(())
}

fn float(number: f64) -> String {
    if !number.is_finite() {
        return number.to_string().to_lowercase();
    }
    // Rust changes to an exponent where Python does.
    let shortest = format!("{number:?}");
    let (digits, exponent) = shortest.split_once('e').unwrap_or((&shortest, ""));
    // Of two shortest forms that are equally near, Python takes the even one, as Rust does when rounding.
    let places = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let rounded =
        if exponent.is_empty() { format!("{number:.places$}") } else { format!("{number:.places$e}") };
    let text = if rounded.parse().map(f64::to_bits) == Ok(number.to_bits()) { rounded } else { shortest };
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

/// transformers' filter of this name, not Jinja2's.
pub fn tojson(value: &Value, arguments: &[Value]) -> Outcome {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match given(&indent) {
        None => None,
        Some(indent) if let Some(text) = indent.as_str() => Some(text.to_owned()),
        Some(width) => {
            let width = expect_int(width)?.max(0) as usize;
            check_length(width.saturating_mul(2 * MAX_DEPTH))?;
            Some(" ".repeat(width))
        }
    };
    let separators = given(&separators).map(list).transpose()?;
    let (after_item, after_key) = match separators.as_deref() {
        None => (if indent.is_some() { "," } else { ", " }, ": "),
        Some([item, key]) => (expect_str(item)?, expect_str(key)?),
        Some(_) => return Err(raises("tojson takes two separators")),
    };
    let is_ascii = is_set(ensure_ascii);
    let mut format =
        CustomFormat::new().separators(after_item, after_key).ensure_ascii(is_ascii).escape_delete(is_ascii);
    if let Some(indent) = &indent {
        format = format.indent(indent);
    }
    let mut json = Vec::new();
    let mut writer = JsonWriter::with_format(&mut json, format);
    dump(value, is_set(sort_keys), 0, &mut writer)?;
    writer.finish();
    std::str::from_utf8(&json).map(Value::from).map_err(|_| unsupported("JSON that is not UTF-8"))
}

fn dump(value: &Value, sort_keys: bool, depth: usize, out: &mut JsonWriter<CustomFormat>) -> Outcome<()> {
    let no_memory = |_| unsupported("JSON of this size");
    check_size(depth, out.position())?;
    match value.kind() {
        ValueKind::String => out.write_str(expect_str(value)?),
        ValueKind::Seq => {
            out.start_array().map_err(no_memory)?;
            for item in value.try_iter()? {
                dump(&item, sort_keys, depth + 1, out)?;
            }
            out.end_array()
        }
        _ if let Some(dict) = Dict::of(value) => {
            let mut entries = Cow::from(dict.entries());
            if sort_keys {
                entries.to_mut().sort_by(|left, right| left.0.cmp(&right.0));
            }
            out.start_object().map_err(no_memory)?;
            for (key, item) in entries.iter() {
                let key = key.as_str().map_or_else(|| scalar(key), |text| Ok(text.into()))?;
                out.write_key(&key).map_err(no_memory)?;
                dump(item, sort_keys, depth + 1, out)?;
            }
            out.end_object()
        }
        _ => out.write_raw(&scalar(value)?),
    }
    .map_err(no_memory)
}

fn scalar(value: &Value) -> Outcome<Cow<'static, str>> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => if value.is_true() { "true" } else { "false" }.into(),
        ValueKind::Number if is_float(value) => {
            float(as_float(value)?).replace("nan", "NaN").replace("inf", "Infinity").into()
        }
        ValueKind::Number => value.to_string().into(),
        ValueKind::Invalid => return Err(unsupported("an integer of more than 128 bits")),
        _ => return Err(raises("a value cannot be written as JSON")),
    })
}

#[cfg(test)]
mod tests {
    use super::float;

    #[test]
    fn floats_are_spelled_as_in_python() {
        let cases = [
            (1.0, "1.0"),
            (-0.0, "-0.0"),
            (0.0001, "0.0001"),
            (0.000_01, "1e-05"),
            (1e15, "1000000000000000.0"),
            (1e16, "1e+16"),
            (-1.5e300, "-1.5e+300"),
            (5e-324, "5e-324"),
            (2_f64.powi(-25), "2.9802322387695312e-08"),
            (f64::NEG_INFINITY, "-inf"),
        ];
        for (number, spelling) in cases {
            assert_eq!(float(number), spelling);
        }
    }
}
