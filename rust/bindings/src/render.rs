//! Requests and their rendering. `kvconductor.rendering` builds on these.

use kvconductor_render as render;
use kvconductor_render::{Dict, Error, MAX_BYTES, MAX_DEPTH, MAX_VALUES, Route, Value};
use pyo3::import_exception;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::errors::{InvalidInputError, LimitExceededError, argument, invalid};

import_exception!(kvconductor.errors, NotRenderableError);

fn raise(error: Error) -> PyErr {
    match error {
        Error::Invalid(message) => InvalidInputError::new_err(message),
        Error::Limit(message) => LimitExceededError::new_err(message),
        Error::Declined(message) => NotRenderableError::new_err(message),
    }
}

#[pyclass(frozen, module = "kvconductor._core")]
pub struct Request {
    parsed: render::Request,
    #[pyo3(get)]
    body: Py<PyAny>,
}

#[pymethods]
impl Request {
    #[new]
    fn new(body: Bound<PyAny>) -> PyResult<Self> {
        let py = body.py();
        let parsed = if let Ok(text) = body.cast::<PyString>() {
            let text = text_of(text)?;
            py.detach(|| render::Request::parse(text.as_bytes()))
        } else if body.is_instance_of::<PyDict>() {
            render::Request::new(Converter { bytes: 0, values: 0 }.value(&body, 0)?)
        } else {
            let bytes: PyBackedBytes =
                body.extract().map_err(|_| invalid("body", "expected bytes, text or a dict"))?;
            py.detach(|| render::Request::parse(&bytes))
        };
        Ok(Self { parsed: parsed.map_err(raise)?, body: body.unbind() })
    }

    #[getter]
    fn model(&self) -> Option<&str> {
        self.parsed.model.as_deref()
    }

    #[getter]
    fn stream(&self) -> bool {
        self.parsed.stream
    }

    #[getter]
    fn previous_response_id(&self) -> Option<&str> {
        self.parsed.previous_response_id.as_deref()
    }

    #[getter]
    fn include_usage(&self) -> bool {
        self.parsed.include_usage()
    }

    #[getter]
    fn has_media(&self) -> bool {
        self.parsed.has_media()
    }

    #[getter]
    fn cache_salt(&self) -> PyResult<Option<&str>> {
        self.parsed.cache_salt().map_err(raise)
    }

    #[getter]
    fn lora_path(&self) -> PyResult<Option<&str>> {
        self.parsed.lora_path().map_err(raise)
    }

    #[getter]
    fn extra_key(&self) -> PyResult<Option<&str>> {
        self.parsed.extra_key().map_err(raise)
    }
}

/// Python's own error would quote the text.
fn text_of<'a>(text: &'a Bound<PyString>) -> PyResult<&'a str> {
    text.to_str().map_err(|_| invalid("body", "holds half a surrogate pair"))
}

/// Converts what `json.loads` gives, within the limits of a parsed body.
struct Converter {
    bytes: usize,
    values: usize,
}

impl Converter {
    fn value(&mut self, object: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(raise(render::Request::too_large()));
        }
        let is_list = object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>();
        Ok(match object {
            _ if let Ok(text) = object.cast::<PyString>() => self.text(text)?,
            _ if object.is_none() => ().into(),
            _ if let Ok(flag) = object.cast::<PyBool>() => flag.is_true().into(),
            _ if let Ok(number) = object.cast::<PyFloat>() => number.value().into(),
            _ if object.is_instance_of::<PyInt>() => match object.extract::<i64>() {
                Ok(small) => small.into(),
                Err(_) => render::number(object.str()?.to_str()?),
            },
            _ if depth == MAX_DEPTH => return Err(raise(render::Request::too_deep())),
            _ if is_list => {
                let items = object.try_iter()?.map(|item| self.value(&item?, depth + 1));
                Value::from_object(items.collect::<PyResult<Vec<_>>>()?)
            }
            _ if let Ok(dict) = object.cast::<PyDict>() => {
                // `json.dumps` spells a key that is a number, as in `logit_bias`.
                let entries = dict
                    .iter()
                    .map(|(key, item)| Ok((self.text(&key.str()?)?, self.value(&item, depth + 1)?)));
                entries.collect::<PyResult<Dict>>()?.into()
            }
            _ => return Err(invalid("body", format_args!("a {} is not JSON", object.get_type().name()?))),
        })
    }

    fn text(&mut self, text: &Bound<PyString>) -> PyResult<Value> {
        let text = text_of(text)?;
        self.bytes += text.len();
        if self.bytes > MAX_BYTES { Err(raise(render::Request::too_large())) } else { Ok(text.into()) }
    }
}

#[pyclass(frozen, module = "kvconductor._core")]
pub struct LocalRenderer(render::Renderer);

#[pymethods]
impl LocalRenderer {
    #[new]
    fn new(py: Python, tokenizer_json: &str, options: &Bound<PyAny>) -> PyResult<Self> {
        let options = argument("options", options)?;
        py.detach(|| render::Renderer::new(tokenizer_json, options)).map(Self).map_err(raise)
    }

    fn render<'py>(
        &self,
        py: Python<'py>,
        request: &Request,
        route: &str,
        now: i64,
        max_model_len: Option<usize>,
    ) -> PyResult<(Bound<'py, PyBytes>, bool)> {
        let parsed = &request.parsed;
        let rendered = py
            .detach(|| self.0.render(parsed, Route::from_path(route)?, now, max_model_len))
            .map_err(raise)?;
        Ok((PyBytes::new(py, bytemuck::cast_slice(&rendered.ids)), rendered.is_partial))
    }

    fn text(&self, py: Python, request: &Request, route: &str, now: i64) -> PyResult<Option<String>> {
        let parsed = &request.parsed;
        py.detach(|| self.0.text(parsed, Route::from_path(route)?, now)).map_err(raise)
    }

    fn spell(&self, token_id: u32) -> Option<String> {
        self.0.spell(token_id)
    }

    fn cache_stats(&self) -> (usize, u64, u64) {
        let stats = self.0.cache_stats();
        (stats.held_bytes, stats.hit_bytes, stats.missed_bytes)
    }

    #[getter]
    fn template_problem(&self) -> Option<String> {
        self.0.template_problem()
    }
}
