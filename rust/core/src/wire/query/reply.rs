//! The replies of the query routes, in JSON and in MessagePack.

use std::sync::Arc;

use crate::error::Error;
use crate::types::matches::{Match, Matches, NONE, WorkerList};
use crate::wire::codec::msgpack::{Fault, Reader};

const INFALLIBLE: &str = "a vector takes any write";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    MessagePack,
}

/// Writes nested maps of text keys and numbers.
trait Writer {
    fn open(out: &mut Vec<u8>, entries: usize);
    /// `plain` text needs no escaping.
    fn key(out: &mut Vec<u8>, text: &str, plain: bool);
    fn number(out: &mut Vec<u8>, value: u64);
    fn close(out: &mut Vec<u8>);
}

struct Json;

impl Writer for Json {
    fn open(out: &mut Vec<u8>, _: usize) {
        out.push(b'{');
    }

    #[inline]
    fn key(out: &mut Vec<u8>, text: &str, plain: bool) {
        if out.last() != Some(&b'{') {
            out.push(b',');
        }
        if plain {
            out.push(b'"');
            out.extend_from_slice(text.as_bytes());
            out.extend_from_slice(b"\":");
        } else {
            serde_json::to_writer(&mut *out, text).expect(INFALLIBLE);
            out.push(b':');
        }
    }

    fn number(out: &mut Vec<u8>, value: u64) {
        out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
    }

    fn close(out: &mut Vec<u8>) {
        out.push(b'}');
    }
}

struct MessagePack;

impl Writer for MessagePack {
    fn open(out: &mut Vec<u8>, entries: usize) {
        rmp::encode::write_map_len(out, entries as u32).expect(INFALLIBLE);
    }

    #[inline]
    fn key(out: &mut Vec<u8>, text: &str, _: bool) {
        rmp::encode::write_str(out, text).expect(INFALLIBLE);
    }

    fn number(out: &mut Vec<u8>, value: u64) {
        rmp::encode::write_uint(out, value).expect(INFALLIBLE);
    }

    fn close(_: &mut Vec<u8>) {}
}

pub fn encode_matches(matches: &Matches, tenant: &str, format: Format) -> Vec<u8> {
    match format {
        Format::Json => write::<Json>(matches, tenant),
        Format::MessagePack => write::<MessagePack>(matches, tenant),
    }
}

pub fn encode_error(error: &Error, format: Format) -> Vec<u8> {
    let body = serde_json::json!({"error": error.to_string()});
    match format {
        Format::Json => serde_json::to_vec(&body).expect(INFALLIBLE),
        Format::MessagePack => rmp_serde::to_vec(&body).expect(INFALLIBLE),
    }
}

/// Once any worker matches, every instance is listed: coordinators do not route to one that is left out.
fn write<W: Writer>(matches: &Matches, tenant: &str) -> Vec<u8> {
    let WorkerList { instances, seats, .. } = &*matches.worker_list;
    let listed = if matches.is_empty() { &[] } else { &instances[..] };
    let mut buffer = Vec::with_capacity(64 + 56 * listed.len() + 128 * matches.len());
    let out = &mut buffer;
    W::open(out, 1);
    W::key(out, tenant, false);
    W::open(out, listed.len());
    let (mut first, mut previous) = (0, (NONE, 0..0));
    for instance in listed {
        let own = std::mem::replace(&mut first, instance.seats_end)..instance.seats_end;
        let found = own.clone().filter_map(|seat| matches.at(seat));
        let (count, longest) =
            found.fold((0, 0), |(count, most), one| (count + 1, one.matched_tokens.max(most)));
        W::key(out, &instance.name, instance.plain);
        W::open(out, 2);
        W::key(out, "longest_matched", true);
        W::number(out, longest);
        W::key(out, "DP", true);
        W::open(out, count);
        for seat in own.map(|seat| seat as usize) {
            let number = matches.by_seat[seat];
            let Some(found) = matches.answers.get(number as usize) else { continue };
            W::key(out, itoa::Buffer::new().format(seats[seat].1), true);
            if previous.0 == number {
                out.extend_from_within(previous.1.clone());
            } else {
                let start = out.len();
                write_match::<W>(out, found);
                previous = (number, start..out.len());
            }
        }
        W::close(out);
        W::close(out);
    }
    W::close(out);
    W::close(out);
    buffer
}

fn write_match<W: Writer>(out: &mut Vec<u8>, found: &Match) {
    W::open(out, 7 + usize::from(found.shared_end > 0));
    let mut field = |name, value: u64| {
        W::key(out, name, true);
        W::number(out, value);
    };
    field("matched_tokens", found.matched_tokens);
    field("npu_blocks", found.npu_blocks.into());
    field("cpu_blocks", found.cpu_blocks.into());
    field("disk_blocks", found.disk_blocks.into());
    field("npu_end", found.npu_end.into());
    field("cpu_end", found.cpu_end.into());
    field("disk_end", found.disk_end.into());
    if found.shared_end > 0 {
        field("shared_end", found.shared_end.into());
    }
    W::close(out);
}

/// Reads a MessagePack reply.
pub fn decode_matches(reply: &[u8]) -> Result<Matches, Error> {
    let mut rows = read_rows(&mut Reader::new(reply))
        .map_err(|_| Error::Invalid("the reply is not that of a query".into()))?;
    rows.sort_by_key(|&(worker, _)| worker);
    rows.dedup_by_key(|&mut (worker, _)| worker);
    let mut matches = Matches::new(Arc::new(WorkerList::new(rows.iter().map(|&(worker, _)| worker))));
    matches.fill(rows.iter().map(|(_, found)| found).enumerate(), Match::clone);
    Ok(matches)
}

type Row<'a> = ((&'a str, u32), Match);

fn read_rows<'a>(reader: &mut Reader<'a>) -> Result<Vec<Row<'a>>, Fault> {
    let text = |reader: &mut Reader<'a>| str::from_utf8(reader.text()?).map_err(|_| Fault::WrongType);
    let mut rows = Vec::new();
    let mut previous: Option<(&[u8], Match)> = None;
    for _tenant in 0..reader.map()? {
        reader.text()?;
        for _ in 0..reader.map()? {
            let instance = text(reader)?;
            for _ in 0..reader.map()? {
                if reader.text()? != b"DP" {
                    reader.skip(1)?;
                    continue;
                }
                for _ in 0..reader.map()? {
                    let rank = text(reader)?.parse().map_err(|_| Fault::WrongType)?;
                    let found = read_match_like(reader, &mut previous)?;
                    rows.push(((instance, rank), found));
                }
            }
        }
    }
    Ok(rows)
}

/// Saves reading a match whose bytes are those of the one before.
fn read_match_like<'a>(
    reader: &mut Reader<'a>,
    previous: &mut Option<(&'a [u8], Match)>,
) -> Result<Match, Fault> {
    if let Some((bytes, found)) = *previous
        && let Some(rest) = reader.rest.strip_prefix(bytes)
    {
        reader.rest = rest;
        return Ok(found);
    }
    let (start, mut found) = (reader.rest, Match::default());
    for _ in 0..reader.map()? {
        match reader.text()? {
            b"matched_tokens" => found.matched_tokens = reader.unsigned()?,
            b"npu_blocks" => found.npu_blocks = reader.unsigned()?,
            b"cpu_blocks" => found.cpu_blocks = reader.unsigned()?,
            b"disk_blocks" => found.disk_blocks = reader.unsigned()?,
            b"npu_end" => found.npu_end = reader.unsigned()?,
            b"cpu_end" => found.cpu_end = reader.unsigned()?,
            b"disk_end" => found.disk_end = reader.unsigned()?,
            b"shared_end" => found.shared_end = reader.unsigned()?,
            _ => drop(reader.skip(1)?),
        }
    }
    *previous = Some((&start[..start.len() - reader.rest.len()], found));
    Ok(found)
}
