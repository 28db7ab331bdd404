//! A router's candidates, and its built-in policies.

use kvconductor_core::routing as core;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::errors::{argument, invalid};
use crate::matches::Matches;

type Worker = (PyBackedStr, u32);

#[pyclass(module = "kvconductor._core", frozen, eq, from_py_object)]
#[derive(Clone, PartialEq, Eq)]
pub struct Load(core::Load);

#[pymethods]
impl Load {
    #[new]
    #[pyo3(signature = (requests = 0, active_tokens = 0, queued_tokens = 0))]
    fn new(requests: i64, active_tokens: i64, queued_tokens: i64) -> Self {
        Self(core::Load { requests, active_tokens, queued_tokens })
    }

    #[getter]
    fn requests(&self) -> i64 {
        self.0.requests
    }

    #[getter]
    fn active_tokens(&self) -> i64 {
        self.0.active_tokens
    }

    #[getter]
    fn queued_tokens(&self) -> i64 {
        self.0.queued_tokens
    }

    fn __getnewargs__(&self) -> (i64, i64, i64) {
        (self.0.requests, self.0.active_tokens, self.0.queued_tokens)
    }

    fn __repr__(&self) -> String {
        crate::as_call(&self.0)
    }
}

#[pyclass(module = "kvconductor._core", frozen)]
pub struct Rule(core::Rule);

#[pymethods]
impl Rule {
    #[new]
    fn new(rule: &Bound<PyAny>) -> PyResult<Self> {
        argument("rule", rule).map(Self)
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn __call__(&self, prompt: f64, hits: Vec<f64>, loads: Vec<Load>) -> Vec<f64> {
        self.0.scores(prompt, &hits, &loads.iter().map(|load| load.0).collect::<Vec<_>>())
    }
}

#[pyclass(module = "kvconductor._core")]
#[derive(Default)]
pub struct Candidates(core::Candidates);

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Candidates {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn replace(&mut self, workers: Vec<Worker>) {
        self.0.replace(workers.iter().map(borrow));
    }

    fn loads<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let loads = PyDict::new(py);
        self.0.loads().try_for_each(|(worker, load)| loads.set_item(worker, Load(load)))?;
        Ok(loads)
    }

    fn book(&mut self, worker: Worker, requests: i64, active_tokens: i64, queued_tokens: i64) {
        self.0.book(borrow(&worker), core::Load { requests, active_tokens, queued_tokens });
    }

    /// A policy of the caller's may look at the router, so nothing is borrowed while it runs.
    fn choose(
        this: &Bound<Self>,
        policy: (Bound<PyAny>, [f64; 3]),
        prompt: u64,
        matches: Option<&Matches>,
        expected: Vec<(Worker, u64)>,
        excluded: Vec<Worker>,
    ) -> PyResult<Option<((String, u32), u64)>> {
        let (score, credits) = policy;
        let offer = this.try_borrow()?.0.offer(
            matches.map(|matches| &matches.0),
            credits,
            expected.iter().map(|(worker, tokens)| (borrow(worker), *tokens)),
            excluded.iter().map(borrow),
        );
        if offer.hits.is_empty() {
            return Ok(None);
        }
        let chosen = match score.cast::<Rule>() {
            Ok(rule) => {
                lowest(&rule.get().0.scores(prompt as f64, &offer.hits, &offer.loads), |a, b| Ok(a < b))?
            }
            Err(_) => lowest(&call_policy(&score, prompt, &offer)?, |a, b| a.lt(b))?,
        };
        let mut candidates = this.try_borrow_mut()?;
        let (instance, rank) = candidates
            .0
            .take(&offer, chosen)
            .ok_or_else(|| invalid("policy", "called set_workers while scoring"))?;
        Ok(Some(((instance.into(), rank), offer.hits[chosen] as u64)))
    }
}

fn borrow((instance, rank): &Worker) -> (&str, u32) {
    (instance, *rank)
}

fn call_policy<'py>(
    score: &Bound<'py, PyAny>,
    prompt: u64,
    offer: &core::Offer,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let hits: Vec<_> = offer.hits.iter().map(|&hit| hit as u64).collect();
    let loads: Vec<_> = offer.loads.iter().copied().map(Load).collect();
    let scores: Vec<_> = score.call1((prompt, hits, loads))?.try_iter()?.collect::<PyResult<_>>()?;
    if scores.len() != offer.hits.len() {
        return Err(invalid(
            "policy",
            format!("gave {} scores for {} workers", scores.len(), offer.hits.len()),
        ));
    }
    Ok(scores)
}

/// The first of the lowest.
fn lowest<T>(scores: &[T], is_less: impl Fn(&T, &T) -> PyResult<bool>) -> PyResult<usize> {
    (1..scores.len()).try_fold(0, |best, at| Ok(if is_less(&scores[at], &scores[best])? { at } else { best }))
}
