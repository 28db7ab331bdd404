//! Answers as read-only Python objects, made only when they are looked at.

use kvconductor_core as core;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PyList, PyMapping};

use crate::errors::raise;

#[pyclass(module = "kvconductor._core", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub struct Match(core::Match);

#[pymethods]
impl Match {
    #[getter]
    fn matched_tokens(&self) -> u64 {
        self.0.matched_tokens
    }

    #[getter]
    fn npu_blocks(&self) -> u32 {
        self.0.npu_blocks
    }

    #[getter]
    fn cpu_blocks(&self) -> u32 {
        self.0.cpu_blocks
    }

    #[getter]
    fn disk_blocks(&self) -> u32 {
        self.0.disk_blocks
    }

    #[getter]
    fn npu_end(&self) -> u32 {
        self.0.npu_end
    }

    #[getter]
    fn cpu_end(&self) -> u32 {
        self.0.cpu_end
    }

    #[getter]
    fn disk_end(&self) -> u32 {
        self.0.disk_end
    }

    #[getter]
    fn shared_end(&self) -> Option<u32> {
        Some(self.0.shared_end).filter(|&end| end > 0)
    }

    fn __repr__(&self) -> String {
        crate::as_call(&self.0).replace(", shared_end=0", "")
    }
}

#[pyclass(module = "kvconductor._core", frozen, mapping)]
pub struct Matches(pub core::Matches);

impl Matches {
    fn find(&self, key: &Bound<PyAny>) -> Option<&core::Match> {
        let (instance, rank): (&str, u32) = key.extract().ok()?;
        self.0.get(instance, rank)
    }

    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        self.0.iter().try_for_each(|(worker, found)| dict.set_item(worker, Match(*found)))?;
        Ok(dict)
    }
}

#[pymethods]
impl Matches {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, key: Bound<PyAny>) -> PyResult<Match> {
        self.find(&key).copied().map(Match).ok_or_else(|| PyKeyError::new_err((key.unbind(),)))
    }

    fn __contains__(&self, key: &Bound<PyAny>) -> bool {
        self.find(key).is_some()
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyList::new(py, self.0.iter().map(|(worker, _)| worker).collect::<Vec<_>>())?.try_iter()
    }

    fn __eq__(&self, other: &Bound<PyAny>) -> PyResult<bool> {
        let Ok(other) = other.cast::<PyMapping>() else { return Ok(false) };
        self.to_dict(other.py())?.eq(PyDict::from_sequence(other.items()?.as_any())?)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("Matches({})", self.to_dict(py)?.repr()?))
    }

    #[pyo3(signature = (key, default = None, /))]
    fn get(&self, key: &Bound<PyAny>, default: Option<Py<PyAny>>) -> PyResult<Option<Py<PyAny>>> {
        let Some(found) = self.find(key) else { return Ok(default) };
        Ok(Some(Py::new(key.py(), Match(*found))?.into_any()))
    }

    fn keys<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.to_dict(py)?.call_method0("keys")
    }

    fn values<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.to_dict(py)?.call_method0("values")
    }

    fn items<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.to_dict(py)?.call_method0("items")
    }
}

#[pyfunction]
pub fn decode_matches(reply: &[u8]) -> PyResult<Matches> {
    core::wire::decode_matches(reply).map(Matches).map_err(raise)
}
