//! A Python dictionary, as templates see it.

use std::sync::Arc;

use hashbrown::HashMap;
use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectExt};

/// Up to this many keys, comparing them all is faster than hashing one.
const SCANNED_KEYS: usize = 32;

/// Keeps its keys in the order of their first insertion.
#[derive(Clone, Debug, Default)]
pub struct Dict {
    entries: Vec<(Value, Value)>,
    /// Where each key is in `entries`; only for more than `SCANNED_KEYS`.
    positions: Option<Box<HashMap<Value, usize>>>,
}

impl Dict {
    pub fn of(value: &Value) -> Option<&Self> {
        value.downcast_object_ref()
    }

    pub fn entries(&self) -> &[(Value, Value)] {
        &self.entries
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        match &self.positions {
            None => self.entries.iter().find(|entry| entry.0.as_str() == Some(key)).map(|entry| &entry.1),
            Some(_) => self.find(&key.into()),
        }
    }

    /// As `get`, but null counts as absent.
    pub fn given(&self, key: &str) -> Option<&Value> {
        self.get(key).filter(|value| !value.is_none())
    }

    pub fn find(&self, key: &Value) -> Option<&Value> {
        self.position(key).map(|position| &self.entries[position].1)
    }

    pub fn insert(&mut self, key: impl Into<Value>, value: impl Into<Value>) {
        let (key, value) = (key.into(), value.into());
        if let Some(position) = self.position(&key) {
            self.entries[position].1 = value;
            return;
        }
        if self.entries.len() >= SCANNED_KEYS {
            let keys = self.entries.iter().map(|entry| entry.0.clone());
            let positions = self.positions.get_or_insert_with(|| Box::new(keys.zip(0..).collect()));
            positions.insert(key.clone(), self.entries.len());
        }
        self.entries.push((key, value));
    }

    pub fn insert_if_absent(&mut self, key: impl Into<Value>, value: impl Into<Value>) {
        let key = key.into();
        if self.position(&key).is_none() {
            self.insert(key, value);
        }
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.get("role").and_then(Value::as_str) == Some(role)
    }

    fn position(&self, key: &Value) -> Option<usize> {
        match (&self.positions, key.as_str()) {
            (Some(positions), _) => positions.get(key).copied(),
            (None, Some(name)) => self.entries.iter().position(|entry| entry.0.as_str() == Some(name)),
            (None, None) => self.entries.iter().position(|entry| entry.0 == *key),
        }
    }
}

impl<K: Into<Value>> Extend<(K, Value)> for Dict {
    fn extend<I: IntoIterator<Item = (K, Value)>>(&mut self, entries: I) {
        for (key, value) in entries {
            self.insert(key, value);
        }
    }
}

impl<K: Into<Value>> FromIterator<(K, Value)> for Dict {
    fn from_iter<I: IntoIterator<Item = (K, Value)>>(entries: I) -> Self {
        let mut dict = Self::default();
        dict.extend(entries);
        dict
    }
}

impl From<Dict> for Value {
    fn from(dict: Dict) -> Self {
        Self::from_object(dict)
    }
}

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.find(key).cloned()
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_key_value_enumerator(|dict| Box::new(dict.entries.iter().cloned()))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.entries.len())
    }
}

/// A dictionary with these keys.
macro_rules! dict {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::dict::Dict::from_iter([$(($key, minijinja::Value::from($value))),*])
    };
}
pub(crate) use dict;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_keeps_its_place_at_any_size() {
        for size in [3, SCANNED_KEYS, SCANNED_KEYS + 1, 500] {
            let mut dict: Dict = (0..size).map(|n| (format!("key {n}"), Value::from(n))).collect();
            dict.insert("key 1", "again");
            assert_eq!(dict.entries().len(), size);
            assert_eq!(dict.entries()[1].1.as_str(), Some("again"));
            assert_eq!(dict.get(&format!("key {}", size - 1)), Some(&Value::from(size - 1)));
            assert_eq!(dict.get("other"), None);
        }
    }
}
