//! The tree in a snapshot: little-endian words, parents before children.
//!
//! ```text
//! tree  = count:u32 run*
//! run   = parent:u32 len:u8 content:u64* count:u32 lane* count:u32 hold*
//! lane  = scope:u32 first:u8 parent_hash:u64 len:u8 hash:u64*
//! hold  = holder:u32 lane:u32 mask:u64 stamp:u64
//! ```
//! `parent` is (number of the run in this order) x 64 + offset, and a hold's `lane` counts within its run.

use hashbrown::HashMap;

use super::ids::RUN_BLOCKS;
use super::lanes::Lane;
use super::{Hold, Holder, LaneId, Position, RunId, Scope, Span, Tree};
use crate::bits;
use crate::error::{Error, sound};
use crate::types::hash::{ContentHash, EngineHash};

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Error> {
    let (word, rest) = bytes.split_first_chunk().ok_or_else(|| Error::damaged("it ends early"))?;
    *bytes = rest;
    Ok(*word)
}

fn take_u32(bytes: &mut &[u8]) -> Result<u32, Error> {
    take(bytes).map(u32::from_le_bytes)
}

fn take_u64(bytes: &mut &[u8]) -> Result<u64, Error> {
    take(bytes).map(u64::from_le_bytes)
}

fn take_hashes<T>(bytes: &mut &[u8], wrap: fn(u64) -> T) -> Result<Vec<T>, Error> {
    let [len] = take(bytes)?;
    sound((1..=RUN_BLOCKS).contains(&len.into()), "a run has an impossible length")?;
    let words = bytes.split_off(..usize::from(len) * 8).ok_or_else(|| Error::damaged("it ends early"))?;
    Ok(words.as_chunks().0.iter().map(|&word| wrap(u64::from_le_bytes(word))).collect())
}

fn put_hashes(out: &mut Vec<u8>, hashes: impl ExactSizeIterator<Item = u64>) {
    out.push(hashes.len() as u8);
    out.extend(hashes.flat_map(u64::to_le_bytes));
}

impl Tree {
    /// Appends the tree, with each hold's stamp as `stamp_of` gives it.
    pub fn save(&self, out: &mut Vec<u8>, stamp_of: impl Fn(&Hold) -> u64) {
        out.reserve(self.slots.len() * 16 + self.runs.len() * 64);
        out.extend((self.runs.len() as u32).to_le_bytes());
        let is_top =
            |&id: &RunId| !self.runs[id].contents.is_empty() && self.runs[id].parent == Position::ROOT;
        let mut stack: Vec<_> = (0..self.run_bound()).filter(is_top).map(|id| (id, Position::ROOT)).collect();
        let mut number = 0;
        let mut lanes = Vec::new();
        while let Some((id, parent)) = stack.pop() {
            let run = &self.runs[id];
            out.extend(parent.0.to_le_bytes());
            put_hashes(out, run.contents.iter().map(|content| content.0));
            lanes.clear();
            lanes.extend(run.holds.iter().map(|hold| hold.lane));
            lanes.sort_unstable();
            lanes.dedup();
            out.extend((lanes.len() as u32).to_le_bytes());
            for lane in lanes.iter().map(|&lane| &self.lanes[lane]) {
                out.extend(lane.scope.0.to_le_bytes());
                out.push(lane.first);
                out.extend(lane.parent.0.to_le_bytes());
                put_hashes(out, lane.hashes.iter().map(|hash| hash.0));
            }
            out.extend((run.holds.len() as u32).to_le_bytes());
            for hold in &run.holds {
                out.extend(hold.holder.0.to_le_bytes());
                out.extend((lanes.partition_point(|&lane| lane < hold.lane) as u32).to_le_bytes());
                out.extend(hold.mask.to_le_bytes());
                out.extend(stamp_of(hold).to_le_bytes());
            }
            stack.extend(self.children(id).map(|(child, offset)| (child, Position::new(number, offset))));
            number += 1;
        }
    }

    /// Reads a tree off the front of `bytes`.
    pub fn load(bytes: &mut &[u8]) -> Result<Self, Error> {
        let mut tree = Self::default();
        for number in 0..take_u32(bytes)? {
            let parent = Position(take_u32(bytes)?);
            let exists = || parent.run() < number && parent.offset() < tree.runs[parent.run()].contents.len();
            sound(parent == Position::ROOT || exists(), "a run has no parent")?;
            let contents = take_hashes(bytes, ContentHash)?;
            sound(tree.follow(parent, &contents).is_none(), "a run is there twice")?;
            let run = tree.branch(parent, &contents);
            let lanes: Result<Vec<_>, _> =
                (0..take_u32(bytes)?).map(|_| tree.load_lane(run, bytes)).collect();
            tree.load_holds(&lanes?, bytes)?;
        }
        Ok(tree)
    }

    fn load_lane(&mut self, run: RunId, bytes: &mut &[u8]) -> Result<LaneId, Error> {
        let (scope, [first], parent) = (Scope(take_u32(bytes)?), take(bytes)?, EngineHash(take_u64(bytes)?));
        let hashes = take_hashes(bytes, EngineHash)?;
        sound(usize::from(first) + hashes.len() <= self.runs[run].contents.len(), "a lane outruns its run")?;
        Ok(self.lanes.add(Lane { hashes, parent, listed: 0, run, above: 0, scope, first }))
    }

    fn load_holds(&mut self, lanes: &[LaneId], bytes: &mut &[u8]) -> Result<(), Error> {
        let mut held: HashMap<LaneId, u64> = HashMap::new();
        for _ in 0..take_u32(bytes)? {
            let (holder, lane) = (Holder(take_u32(bytes)?), take_u32(bytes)? as usize);
            let lane = *lanes.get(lane).ok_or_else(|| Error::damaged("a hold has no lane"))?;
            let (mask, stamp) = (take_u64(bytes)?, take_u64(bytes)?);
            let Lane { first, hashes, scope, .. } = &self.lanes[lane];
            sound(
                mask != 0 && mask & !bits::range((*first).into(), hashes.len()) == 0,
                "a hold outruns its lane",
            )?;
            sound([Scope::SHARED, Scope::private(holder.owner())].contains(scope), "a lane is another's")?;
            sound(self.hold(holder, Span { lane, mask }, stamp) == 0, "a block is held twice")?;
            *held.entry(lane).or_default() |= mask;
        }
        for &lane in lanes {
            let mask = held.get(&lane).copied().unwrap_or_default();
            let end = usize::from(self.lanes[lane].first) + self.lanes[lane].hashes.len();
            sound(bits::end(mask) == end, "a lane has a tail that nobody holds")?;
            sound(self.list(Span { lane, mask }) == RUN_BLOCKS, "an engine hash is there twice")?;
        }
        Ok(())
    }
}
