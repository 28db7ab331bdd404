//! The core's refusals as Python exceptions.

use kvconductor_core::Error;
use pyo3::create_exception;
use pyo3::exceptions::{PyLookupError, PyValueError};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

create_exception!(
    kvconductor._core,
    InvalidInputError,
    PyValueError,
    "The input is wrong; the message names the field."
);
create_exception!(
    kvconductor._core,
    LimitExceededError,
    InvalidInputError,
    "The input is larger than a setting allows."
);
create_exception!(
    kvconductor._core,
    UnknownModelError,
    PyLookupError,
    "Nothing is registered for that model and tenant."
);
create_exception!(
    kvconductor._core,
    SnapshotError,
    PyValueError,
    "A snapshot is damaged, or of a newer format."
);

#[expect(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(_) => InvalidInputError::new_err(message),
        Error::Limit { .. } => LimitExceededError::new_err(message),
        Error::UnknownModel { .. } => UnknownModelError::new_err(message),
        Error::Snapshot(_) => SnapshotError::new_err(message),
    }
}

/// Gives each class the status of its refusal, which Python's routes and clients read.
pub fn add_http_statuses(py: Python) -> PyResult<()> {
    let one_of_each = [
        Error::Invalid(String::new()),
        Error::Limit { field: "", setting: "", limit: 0 },
        Error::UnknownModel { model: String::new(), tenant: String::new() },
    ];
    for error in one_of_each {
        let status = error.http_status();
        raise(error).get_type(py).setattr("http_status", status)?;
    }
    Ok(())
}

pub fn invalid(field: &str, fault: impl std::fmt::Display) -> PyErr {
    raise(Error::field(field, fault))
}

/// Converts an argument, and names it if that fails.
pub fn argument<T: DeserializeOwned>(field: &str, value: &Bound<PyAny>) -> PyResult<T> {
    pythonize::depythonize(value).map_err(|fault| invalid(field, fault))
}
