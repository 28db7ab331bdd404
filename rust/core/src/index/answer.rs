//! Queries: from a prompt or a request's bytes to an answer.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Index;
use super::stats::{Stopwatch, Timing};
use crate::error::Error;
use crate::types::hash::Shape;
use crate::types::matches::Matches;
use crate::types::query::{Prompt, Query};
use crate::wire::{Format, Request, RequestDecoder, encode_error, encode_matches};

pub struct Reply {
    pub status: u16,
    pub format: Format,
    pub body: Vec<u8>,
}

thread_local! {
    static DECODER: RefCell<RequestDecoder> = RefCell::default();
}

impl Index {
    /// Answers a query, and leaves it out of the statistics.
    pub fn query(&self, query: &Query) -> Result<Matches, Error> {
        self.find(query, || {})
    }

    pub fn query_counted(&self, query: &Query, stopwatch: Stopwatch) -> Result<Matches, Error> {
        let mut timing = Timing::new(stopwatch);
        let found = self.find(query, || timing.lap());
        timing.lap();
        let by_hash = matches!(query.prompt, Prompt::Hashes(_));
        self.stats.lock().record(by_hash, found.as_ref().map(|matches| (query, matches)), &timing);
        found
    }

    /// One query route, refusals included.
    pub fn answer(&self, request: &Request, body: &[u8], stopwatch: Stopwatch) -> Reply {
        let (format, mut timing) = (request.reply_format(), Timing::new(stopwatch));
        DECODER.with_borrow_mut(|decoder| {
            let query = decoder.decode(request, body, &self.config);
            let found = query.and_then(|query| Ok((query, self.find(&query, || timing.lap())?)));
            timing.lap();
            let (status, body) = match &found {
                Ok((query, matches)) => (200, encode_matches(matches, query.tenant, format)),
                Err(error) => (error.http_status(), encode_error(error, format)),
            };
            timing.lap();
            self.stats.lock().record(
                request.by_hash,
                found.as_ref().map(|(query, matches)| (query, matches)),
                &timing,
            );
            Reply { status, format, body }
        })
    }

    fn find(&self, query: &Query, hashed: impl FnOnce()) -> Result<Matches, Error> {
        query.check(&self.config)?;
        let model = self.model(query.tenant, query.model).filter(|model| model.members.load(Relaxed) > 0);
        let model = model
            .ok_or_else(|| Error::UnknownModel { model: query.model.into(), tenant: query.tenant.into() })?;
        let shapes: SmallVec<Shape, 2> = model.index.read().shapes().collect();
        let stands_for_tokens =
            matches!(query.prompt, Prompt::Hashes(_)) && query.in_tokens && query.block_size > 0;
        if stands_for_tokens && shapes.iter().any(|&shape| shape != Shape::plain(query.block_size)) {
            let fault =
                format!("the model is not indexed at block_size {} alone; send token_ids", query.block_size);
            return Err(Error::field("block_hashes", fault));
        }
        let paths: Result<SmallVec<_, 2>, _> =
            shapes.iter().map(|&shape| query.path(shape, &self.config)).collect();
        let paths = paths?;
        hashed();
        let hashed: SmallVec<_, 2> = shapes.into_iter().zip(paths.iter().map(AsRef::as_ref)).collect();
        let matches = model.index.read().find(query, &hashed);
        model.queries.fetch_add(1, Relaxed);
        if !query.cache_salt.is_empty() {
            model.salted_queries.fetch_add(1, Relaxed);
        }
        model
            .hit_queries
            .fetch_add(matches.answers.iter().any(|found| found.matched_tokens > 0).into(), Relaxed);
        Ok(matches)
    }
}
