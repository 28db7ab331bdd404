//! Snapshots of all models.
//!
//! ```text
//! snapshot = "KVCSNAP\n" format:u32 checksum:u64 content
//! content  = length:u64 catalog tree*
//! ```
//! Numbers are little-endian, and the checksum is the XXH3-64 of the content. The catalog is MessagePack
//! with named fields; one tree follows for each of its models. Every type that the catalog reaches is part
//! of the format: a field may be added with a default, and any other change needs a new format number and
//! a reader for the old one.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Directory, Index, MemberRole, Model, Models};
use crate::error::{Error, sound};
use crate::model::{ModelIndex, ModelSnapshot};

const MAGIC: &[u8; 8] = b"KVCSNAP\n";
const FORMAT: u32 = 1;
const HEADER: usize = MAGIC.len() + 4 + 8;

#[derive(Serialize, Deserialize)]
struct Catalog<'a> {
    /// Whether adapters and salts are part of the trees.
    identities: bool,
    #[serde(with = "serde_bytes", borrow)]
    attachment: Cow<'a, [u8]>,
    directory: Cow<'a, Directory>,
    /// (tenant, model, index)
    models: Vec<(String, String, ModelSnapshot<'a>)>,
}

#[derive(Debug)]
pub struct Restored {
    pub attachment: Vec<u8>,
    /// False if only the registrations could be kept.
    pub kept_blocks: bool,
}

/// Fills in the header of a snapshot whose content is complete.
pub fn seal(snapshot: &mut [u8]) {
    if let Some((header, content)) = snapshot.split_at_mut_checked(HEADER) {
        header
            .copy_from_slice(&[&MAGIC[..], &FORMAT.to_le_bytes(), &xxh3_64(content).to_le_bytes()].concat());
    }
}

fn unseal(snapshot: &[u8]) -> Result<&[u8], Error> {
    let short = || Error::damaged("it ends early");
    let rest =
        snapshot.strip_prefix(MAGIC).ok_or_else(|| Error::damaged("it does not begin as a snapshot does"))?;
    let (format, rest) = rest.split_first_chunk().ok_or_else(short)?;
    let format = u32::from_le_bytes(*format);
    if format > FORMAT {
        return Err(Error::Snapshot(format!(
            "the snapshot is of the newer format {format}; this release reads up to {FORMAT}"
        )));
    }
    let (checksum, content) = rest.split_first_chunk().ok_or_else(short)?;
    sound(format == FORMAT && u64::from_le_bytes(*checksum) == xxh3_64(content), "its checksum is wrong")?;
    Ok(content)
}

impl Index {
    /// Writers wait meanwhile; queries do not.
    pub fn save(&self, attachment: &[u8]) -> Vec<u8> {
        let directory = self.directory.lock();
        let models = self.all_models();
        let indexes: Vec<_> = models.iter().map(|(_, _, model)| model.index.read()).collect();
        let snapshots = models
            .iter()
            .zip(&indexes)
            .map(|((tenant, name, _), index)| (tenant.clone(), name.clone(), index.snapshot()));
        let catalog = Catalog {
            identities: self.config.identities,
            attachment: attachment.into(),
            directory: Cow::Borrowed(&directory),
            models: snapshots.collect(),
        };
        let mut out = vec![0; HEADER + 8];
        rmp_serde::encode::write_named(&mut out, &catalog).expect("a vector takes any write");
        let length = (out.len() - HEADER - 8) as u64;
        out[HEADER..HEADER + 8].copy_from_slice(&length.to_le_bytes());
        for index in &indexes {
            index.save_tree(&mut out);
        }
        drop(catalog);
        drop((indexes, directory));
        seal(&mut out);
        out
    }

    /// Replaces everything, or nothing.
    pub fn restore(&self, snapshot: &[u8]) -> Result<Restored, Error> {
        let short = || Error::damaged("it ends early");
        let (length, rest) = unseal(snapshot)?.split_first_chunk().ok_or_else(short)?;
        let (catalog, mut trees) =
            rest.split_at_checked(u64::from_le_bytes(*length) as usize).ok_or_else(short)?;
        let catalog: Catalog = rmp_serde::from_slice(catalog).map_err(Error::damaged)?;
        let (mut directory, mut models) = (catalog.directory.into_owned(), Models::new());
        for (tenant, name, snapshot) in catalog.models {
            let index = ModelIndex::load(snapshot, &mut trees, self.config)?;
            models.entry(tenant).or_default().insert(name, Model::new(index));
        }
        sound(trees.is_empty(), "it has trailing bytes")?;
        link(&mut directory, &models)?;
        // Blocks that were indexed under the other identity mode would match the wrong queries.
        let kept_blocks = catalog.identities == self.config.identities;
        if !kept_blocks {
            for model in models.values().flat_map(BTreeMap::values) {
                directory.empty(model, &mut model.index.write());
            }
        }
        let mut current = self.directory.lock();
        directory.last_id = directory.last_id.max(current.last_id);
        *current = directory;
        let _old = std::mem::replace(&mut *self.models.write(), models);
        Ok(Restored { attachment: catalog.attachment.into_owned(), kept_blocks })
    }
}

/// Links the members to their models, and checks that the directory and the indexes agree.
fn link(directory: &mut Directory, models: &Models) -> Result<(), Error> {
    let is_issued = |id: u64| (1..=directory.last_id).contains(&id);
    for (&id, member) in &mut directory.members {
        let model = models.get(&member.spec.tenant).and_then(|models| models.get(&member.spec.model));
        let model = model.ok_or_else(|| Error::damaged("a member has no model"))?;
        let has_worker = match member.worker {
            Some(owner) => {
                member.spec.role == MemberRole::Worker && model.index.read().member_of(owner) == Some(id.0)
            }
            None => member.spec.role != MemberRole::Worker,
        };
        let has_streams = member
            .streams
            .iter()
            .all(|stream| directory.streams.get(stream).is_some_and(|stream| stream.member == id));
        sound(
            is_issued(id.0) && has_worker && has_streams && member.spec.block_size > 0,
            "a member is inconsistent",
        )?;
        member.model = Some(model.clone());
        model.members.fetch_add(1, Relaxed);
        model.workers.fetch_add(member.worker.is_some().into(), Relaxed);
    }
    let has_member = |(id, stream): (&crate::types::event::StreamId, &super::Stream)| {
        is_issued(id.0)
            && directory.members.get(&stream.member).is_some_and(|member| member.streams.contains(id))
    };
    sound(
        directory.last_id < u64::MAX / 2 && directory.streams.iter().all(has_member),
        "a stream has no member",
    )
}
