//! The index of all models. Every call that may wait for a lock lets go of the GIL first.

use std::collections::BTreeMap;

use kvconductor_core::wire::{Format, PostedBatch, Request};
use kvconductor_core::{Config, Media, MemberId, MemberSpec, Options, Prompt, Query, StreamId};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};
use pythonize::pythonize;

use crate::clock::{half_pace, now, stopwatch};
use crate::errors::{argument, invalid, raise};
use crate::integers;
use crate::matches::Matches;

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(module = "kvconductor._core", frozen)]
pub struct EventBatch(PostedBatch);

#[pymethods]
impl EventBatch {
    #[getter]
    fn instance_id(&self) -> &str {
        &self.0.instance_id
    }

    #[getter]
    fn model_name(&self) -> Option<&str> {
        self.0.model_name.as_deref()
    }

    #[getter]
    fn tenant_id(&self) -> Option<&str> {
        self.0.tenant_id.as_deref()
    }

    #[getter]
    fn block_size(&self) -> u32 {
        self.0.block_size
    }

    #[getter]
    fn dp_ranks(&self) -> Vec<u32> {
        self.0.by_rank.keys().copied().collect()
    }
}

#[pyclass(module = "kvconductor._core", frozen)]
pub struct Index(kvconductor_core::Index);

impl Index {
    fn ask(
        &self,
        py: Python,
        query: Query,
        block_size: Option<&Object>,
        media: Option<&Object>,
    ) -> PyResult<Matches> {
        let block_size = block_size.map_or(Ok(0), |size| argument("block_size", size))?;
        let media: Vec<Media> = media.map_or(Ok(Vec::new()), |media| argument("media", media))?;
        let query = Query { block_size, media: &media, ..query };
        py.detach(|| self.0.query_counted(&query, &stopwatch())).map(Matches).map_err(raise)
    }
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
impl Index {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(settings: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let config = settings.map_or(Ok(Config::default()), |settings| argument("settings", settings))?;
        Ok(Self(kvconductor_core::Index::new(config)))
    }

    #[pyo3(signature = (instance_id, dp_rank, *, model, tenant_id, block_size, role))]
    fn add_member(
        &self,
        instance_id: String,
        dp_rank: u32,
        model: String,
        tenant_id: String,
        block_size: u32,
        role: &Object,
    ) -> PyResult<u64> {
        let spec = MemberSpec {
            instance: instance_id,
            rank: dp_rank,
            model,
            tenant: tenant_id,
            block_size,
            role: argument("role", role)?,
        };
        role.py().detach(|| self.0.add_member(spec)).map(|member| member.0).map_err(raise)
    }

    #[pyo3(signature = (member, *, sglang, count_copies, offload, restores_all_groups, older_drafter = None))]
    fn set_options(
        &self,
        member: u64,
        sglang: bool,
        count_copies: bool,
        offload: &Object,
        restores_all_groups: bool,
        older_drafter: Option<bool>,
    ) -> PyResult<()> {
        let options = Options {
            sglang,
            count_copies,
            offload: argument("offload", offload)?,
            restores_all_groups,
            older_drafter,
        };
        offload.py().detach(|| self.0.set_options(MemberId(member), options));
        Ok(())
    }

    fn remove_member(&self, py: Python, member: u64) {
        py.detach(|| self.0.remove_member(MemberId(member)));
    }

    fn add_stream(&self, py: Python, member: u64, url: &str, tier: &Object) -> PyResult<u64> {
        let tier = argument("tier", tier)?;
        Ok(py.detach(|| self.0.add_stream(MemberId(member), url, tier)).0)
    }

    fn move_stream(&self, py: Python, stream: u64, url: &str) {
        py.detach(|| self.0.move_stream(StreamId(stream), url));
    }

    fn remove_stream(&self, py: Python, stream: u64) {
        py.detach(|| self.0.remove_stream(StreamId(stream), now()));
    }

    fn mark(&self, py: Python, stream: u64, what: &Object) -> PyResult<()> {
        let mark = argument("what", what)?;
        py.detach(|| self.0.mark(StreamId(stream), mark, now()));
        Ok(())
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
    fn ingest<'py>(&self, py: Python<'py>, batches: Vec<(u64, PyBackedBytes)>) -> PyResult<Object<'py>> {
        let notices = py.detach(|| {
            self.0.ingest(batches.iter().map(|(stream, payload)| (StreamId(*stream), &**payload)), now())
        });
        Ok(pythonize(py, &notices)?)
    }

    fn decode_events(&self, py: Python, body: &[u8]) -> PyResult<EventBatch> {
        py.detach(|| PostedBatch::decode(body, self.0.config())).map(EventBatch).map_err(raise)
    }

    fn apply_events(&self, py: Python, batch: &EventBatch, members: &Object) -> PyResult<usize> {
        let members: BTreeMap<u32, MemberId> = argument("members", members)?;
        Ok(py.detach(|| self.0.apply_posted(&batch.0, &members, now())))
    }

    #[pyo3(signature = (model, token_ids, tenant_id = "default", block_size = None, lora_name = None, cache_salt = None, media = None, predict = false))]
    fn query(
        &self,
        model: &str,
        token_ids: &Object,
        tenant_id: &str,
        block_size: Option<&Object>,
        lora_name: Option<&str>,
        cache_salt: Option<&str>,
        media: Option<&Object>,
        predict: bool,
    ) -> PyResult<Matches> {
        let tokens = integers::tokens(token_ids)?;
        let (lora_name, cache_salt) = (lora_name.unwrap_or_default(), cache_salt.unwrap_or_default());
        let query = Query {
            tenant: tenant_id,
            lora_name,
            cache_salt,
            predict,
            ..Query::new(model, Prompt::Tokens(&tokens))
        };
        self.ask(token_ids.py(), query, block_size, media)
    }

    #[pyo3(signature = (
        model, block_hashes, tenant_id = "default", block_size = None, lora_name = None, cache_salt = None, media = None,
        in_tokens = false,
    ))]
    fn query_by_hash(
        &self,
        model: &str,
        block_hashes: &Object,
        tenant_id: &str,
        block_size: Option<&Object>,
        lora_name: Option<&str>,
        cache_salt: Option<&str>,
        media: Option<&Object>,
        in_tokens: bool,
    ) -> PyResult<Matches> {
        let hashes = integers::hashes(block_hashes)?;
        let (lora_name, cache_salt) = (lora_name.unwrap_or_default(), cache_salt.unwrap_or_default());
        let query = Query {
            tenant: tenant_id,
            lora_name,
            cache_salt,
            in_tokens,
            ..Query::new(model, Prompt::Hashes(&hashes))
        };
        self.ask(block_hashes.py(), query, block_size, media)
    }

    fn answer<'py>(
        &self,
        py: Python<'py>,
        by_hash: bool,
        body: &Object<'py>,
        content_type: &[u8],
        query_string: &[u8],
        accept: &[u8],
    ) -> PyResult<(u16, &'static [u8], Bound<'py, PyBytes>)> {
        let request = Request { by_hash, content_type, query_string, accept };
        let buffer = PyBuffer::<u8>::get(body)?;
        let body = buffer.as_slice_ptr().ok_or_else(|| invalid("body", "must be contiguous"))?;
        // SAFETY: an exported buffer stays where it is, and the caller does not write to it during the call.
        let body = unsafe { body.as_ref() };
        let reply = py.detach(|| self.0.answer(&request, body, &stopwatch()));
        let content_type: &[u8] = match reply.format {
            Format::Json => b"application/json",
            Format::MessagePack => b"application/msgpack",
        };
        Ok((reply.status, content_type, PyBytes::new(py, &reply.body)))
    }

    fn maintain(&self, py: Python) {
        py.detach(|| self.0.maintain(now(), half_pace()));
    }

    fn stream_status<'py>(&self, py: Python<'py>, stream: u64) -> PyResult<Object<'py>> {
        Ok(pythonize(py, &py.detach(|| self.0.stream_status(StreamId(stream))))?)
    }

    fn member_status<'py>(&self, py: Python<'py>, member: u64) -> PyResult<Object<'py>> {
        Ok(pythonize(py, &py.detach(|| self.0.member_status(MemberId(member))))?)
    }

    fn model_status<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        Ok(pythonize(py, &py.detach(|| self.0.model_status()))?)
    }

    fn query_stats<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        Ok(pythonize(py, &py.detach(|| self.0.query_stats()))?)
    }

    fn save<'py>(&self, py: Python<'py>, attachment: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        let snapshot = py.detach(|| self.0.save(attachment));
        // Copying hundreds of megabytes under the GIL would stall every query, and so would zeroing them.
        // SAFETY: the new object is ours alone until it is returned, and all its bytes are written first.
        unsafe {
            let bytes = pyo3::ffi::PyBytes_FromStringAndSize(std::ptr::null(), snapshot.len().cast_signed());
            let bytes = Bound::from_owned_ptr_or_err(py, bytes)?.cast_into_unchecked::<PyBytes>();
            let start = pyo3::ffi::PyBytes_AsString(bytes.as_ptr()).cast::<std::mem::MaybeUninit<u8>>();
            let content = std::slice::from_raw_parts_mut(start, snapshot.len());
            py.detach(move || {
                content.write_copy_of_slice(&snapshot);
            });
            Ok(bytes)
        }
    }

    fn load(&self, py: Python, snapshot: &[u8]) -> PyResult<(Vec<u8>, bool)> {
        let restored = py.detach(|| self.0.restore(snapshot)).map_err(raise)?;
        Ok((restored.attachment, restored.kept_blocks))
    }
}
