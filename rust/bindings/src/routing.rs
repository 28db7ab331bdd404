//! A router's candidates, and its built-in policies.

use kvconductor_core::routing as core;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyDict};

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
pub struct Formula(core::Formula);

#[pymethods]
impl Formula {
    #[new]
    fn new(formula: &Bound<PyAny>) -> PyResult<Self> {
        argument("formula", formula).map(Self)
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn __call__(&self, prompt: f64, hits: Vec<f64>, loads: Vec<Load>) -> Vec<f64> {
        self.0.scores(&core::Offer::new(prompt, hits.into_iter().zip(loads.iter().map(|load| load.0))))
    }
}

#[pyclass(module = "kvconductor._core")]
pub struct Candidates(core::Candidates);

/// The worker; its confirmed, predicted and queued tokens; and the ticket.
type Choice = ((String, u32), u64, u64, u64, u64);

#[pymethods]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
impl Candidates {
    #[new]
    fn new(seed: u64, starts_as_listed: bool, memory_secs: f64, block_size: u32) -> Self {
        Self(core::Candidates::new(seed, starts_as_listed, memory_secs, block_size))
    }

    fn replace(&mut self, workers: Vec<(Worker, u8, u32, bool)>) {
        self.0.replace(workers.iter().map(|&(ref worker, avoidance, block_size, lacks_events)| {
            (borrow(worker), core::Status { avoidance, block_size, lacks_events })
        }));
    }

    fn set_avoidance(&mut self, worker: Worker, avoidance: u8) {
        self.0.set_avoidance(borrow(&worker), avoidance);
    }

    fn loads<'py>(&self, py: Python<'py>, now: f64) -> PyResult<Bound<'py, PyDict>> {
        let loads = PyDict::new(py);
        self.0.loads(now).try_for_each(|(worker, load)| loads.set_item(worker, Load(load)))?;
        Ok(loads)
    }

    fn book(&mut self, worker: Worker, requests: i64, active_tokens: i64, queued_tokens: i64, now: f64) {
        self.0.book(borrow(&worker), core::Load { requests, active_tokens, queued_tokens }, now);
    }

    fn end_prefill(&mut self, worker: Worker, queued_tokens: i64, now: f64) {
        self.0.end_prefill(borrow(&worker), queued_tokens, now);
    }

    fn report(&mut self, worker: Worker, running: u32, waiting: u32, now: f64) {
        self.0.report(borrow(&worker), running, waiting, now);
    }

    fn withdraw(&mut self, ticket: u64) {
        self.0.withdraw(ticket);
    }

    /// A policy of the caller's may look at the router, so nothing is borrowed while it runs.
    fn choose(
        this: &Bound<Self>,
        policy: (Bound<PyAny>, [f64; 3]),
        prompt: (Bound<PyBytes>, u64, bool, PyBackedStr),
        matches: Option<&Matches>,
        only: Option<Worker>,
        excluded: Vec<Worker>,
        now: f64,
    ) -> PyResult<Option<Choice>> {
        let ((score, credits), (packed, length, is_whole, identity)) = (policy, prompt);
        let request = core::Request {
            tokens: packed.as_bytes().as_chunks().0,
            length,
            reusable: length.saturating_sub(is_whole.into()),
            identity: &identity,
            matches: matches.map(|matches| &matches.0),
            credits,
            now,
        };
        let (offer, shortlist) =
            this.try_borrow_mut()?.0.offer(&request, only.as_ref().map(borrow), excluded.iter().map(borrow));
        if offer.entries.is_empty() {
            return Ok(None);
        }
        let chosen = match score.cast::<Formula>() {
            Ok(formula) => lowest(formula.get().0.scores(&offer), |a, b| Ok(a < b))?,
            Err(_) => lowest(call_policy(&score, length, &offer)?, |a, b| a.lt(b))?,
        };
        let mut candidates = this.try_borrow_mut()?;
        let core::Choice { worker, confirmed_tokens, predicted_tokens, queued_tokens, ticket } = candidates
            .0
            .take(&request, &offer, &shortlist, chosen)
            .ok_or_else(|| invalid("policy", "called set_workers while scoring"))?;
        Ok(Some(((worker.0.into(), worker.1), confirmed_tokens, predicted_tokens, queued_tokens, ticket)))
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
    let hits: Vec<_> = offer.entries.iter().map(|worker| worker.hit as u64).collect();
    let loads: Vec<_> = offer.entries.iter().map(|worker| Load(worker.load)).collect();
    let scores: Vec<_> = score.call1((prompt, hits, loads))?.try_iter()?.collect::<PyResult<_>>()?;
    if scores.len() != offer.entries.len() {
        return Err(invalid(
            "policy",
            format!("gave {} scores for {} workers", scores.len(), offer.entries.len()),
        ));
    }
    Ok(scores)
}

/// The first of the lowest.
fn lowest<T>(scores: Vec<T>, is_less: impl Fn(&T, &T) -> PyResult<bool>) -> PyResult<usize> {
    let mut scores = scores.into_iter().enumerate();
    let mut best = scores.next().expect("an empty offer is not scored");
    for other in scores {
        if is_less(&other.1, &best.1)? {
            best = other;
        }
    }
    Ok(best.0)
}
