//! Jinja2's filters for lists and dictionaries.

use std::cmp::Ordering;

use hashbrown::HashSet;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, State, Value, filters};

use super::python::{
    Arguments, Filter, Generator, Outcome, add_filter, bind, compare, expect_str, given, is_set, list,
    raises, unsupported,
};
use super::{methods, operators, printing};
use crate::dict::Dict;

const FILTERS: &[(&str, Filter)] = &[
    ("length", length),
    ("count", length),
    ("list", |value, _| list(value).map(Value::from_object)),
    ("first", |value, _| match value.try_iter() {
        Ok(mut items) if !value.is_none() => Ok(items.next().unwrap_or_default()),
        _ => Err(raises("a value is not iterable")),
    }),
    ("last", |value, _| match value {
        _ if Generator::is(value) => Err(raises("a generator has no last item")),
        _ => Ok(list(value)?.pop().unwrap_or_default()),
    }),
    ("reverse", |value, _| {
        let items = || list(value).map(|items| items.into_iter().rev().collect::<Vec<_>>());
        match value.as_str() {
            Some(text) => Ok(text.chars().rev().collect::<String>().into()),
            None if Generator::is(value) => items().map(Value::from_object),
            None => items().map(Generator::over),
        }
    }),
    ("items", |value, _| Ok(Generator::over(if value.is_undefined() { Vec::new() } else { pairs(value)? }))),
    ("join", join),
    ("sort", |value, arguments| {
        let [reverse, case_sensitive, attribute] =
            bind(arguments, ["reverse", "case_sensitive", "attribute"])?;
        sorted(keyed(list(value)?, given(&attribute), case_sensitive)?, is_set(reverse))
            .map(Value::from_object)
    }),
    ("dictsort", |value, arguments| {
        let [case_sensitive, by, reverse] = bind(arguments, ["case_sensitive", "by", "reverse"])?;
        let position = Value::from(i64::from(by.is_some_and(|by| by.as_str() == Some("value"))));
        sorted(keyed(pairs(value)?, Some(&position), case_sensitive)?, is_set(reverse))
            .map(Value::from_object)
    }),
    ("min", |value, arguments| extreme(value, arguments, false)),
    ("max", |value, arguments| extreme(value, arguments, true)),
    ("unique", unique),
];

pub fn register(environment: &mut Environment) {
    for &(name, filter) in FILTERS {
        add_filter(environment, name.into(), filter);
    }
    environment.add_filter("_map", filters::map);
    environment.add_filter("_select", filters::select);
    environment.add_filter("_reject", filters::reject);
    environment.add_filter("_selectattr", filters::selectattr);
    environment.add_filter("_rejectattr", filters::rejectattr);
    for builtin in ["_map", "_select", "_reject", "_selectattr", "_rejectattr"] {
        environment.add_filter(
            &builtin[1..],
            move |state: &mut State, Arguments(all): Arguments| -> Outcome {
                let items =
                    if all[0].is_true() { list(&state.apply_filter(builtin, all)?)? } else { Vec::new() };
                Ok(Generator::over(items))
            },
        );
    }
}

fn length(value: &Value, _: &[Value]) -> Outcome {
    let length = if value.is_undefined() { Some(0) } else { value.len() };
    length.map(Value::from).ok_or_else(|| raises("a value has no length"))
}

fn pairs(value: &Value) -> Outcome<Vec<Value>> {
    let dict = Dict::of(value).ok_or_else(|| raises("a value is not an object"))?;
    Ok(dict.entries().iter().map(|(key, item)| Tuple::from([key.clone(), item.clone()]).into()).collect())
}

/// Follows a path such as `function.name`.
fn part_of(item: &Value, path: Option<&Value>) -> Outcome {
    match path {
        None => Ok(item.clone()),
        Some(index) if index.is_integer() => item.get_item(index),
        Some(path) => expect_str(path)?.split('.').try_fold(item.clone(), |item, step| match step.parse() {
            Ok(index) => item.get_item_by_index(index),
            Err(_) if step.contains(',') => Err(unsupported("sorting by several attributes")),
            Err(_) => operators::item(&item, &step.into()),
        }),
    }
}

fn join(value: &Value, arguments: &[Value]) -> Outcome {
    let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
    let items =
        list(value)?.iter().map(|item| part_of(item, given(&attribute))).collect::<Outcome<Vec<_>>>()?;
    let parts = items.iter().map(printing::str).collect::<Outcome<Vec<_>>>()?;
    methods::join(&printing::str(&separator.unwrap_or_default())?, &parts)
}

/// Each item after the key that it is sorted or told apart by.
fn keyed(
    items: Vec<Value>,
    path: Option<&Value>,
    case_sensitive: Option<Value>,
) -> Outcome<Vec<(Value, Value)>> {
    let ignores_case = !is_set(case_sensitive);
    let with_key = |item| {
        let key = part_of(&item, path)?;
        Ok((
            key.as_str().filter(|_| ignores_case).map(|text| text.to_lowercase().into()).unwrap_or(key),
            item,
        ))
    };
    items.into_iter().map(with_key).collect()
}

fn sorted(mut items: Vec<(Value, Value)>, is_reversed: bool) -> Outcome<Vec<Value>> {
    let is_of = |kind| {
        items
            .iter()
            .all(|(key, _)| key.kind() == kind && compare(key, key).is_ok_and(|order| order.is_some()))
    };
    if items.len() > 1 && !is_of(ValueKind::String) && !is_of(ValueKind::Number) {
        return Err(unsupported("sorting anything but strings or numbers"));
    }
    let direction = if is_reversed { Ordering::reverse } else { std::convert::identity };
    items.sort_by(|left, right| direction(left.0.cmp(&right.0)));
    Ok(items.into_iter().map(|(_, item)| item).collect())
}

fn extreme(value: &Value, arguments: &[Value], is_largest: bool) -> Outcome {
    let [case_sensitive, attribute] = bind(arguments, ["case_sensitive", "attribute"])?;
    let items = sorted(keyed(list(value)?, given(&attribute), case_sensitive)?, is_largest)?;
    Ok(items.into_iter().next().unwrap_or_default())
}

fn unique(value: &Value, arguments: &[Value]) -> Outcome {
    let [case_sensitive, attribute] = bind(arguments, ["case_sensitive", "attribute"])?;
    let items = keyed(list(value)?, given(&attribute), case_sensitive)?;
    if !items.iter().all(|(key, _)| key.as_str().is_some() || key.is_integer() || key.is_none()) {
        return Err(unsupported("unique on anything but strings and integers"));
    }
    let mut seen = HashSet::new();
    Ok(Generator::over(
        items.into_iter().filter_map(|(key, item)| seen.insert(key).then_some(item)).collect(),
    ))
}
