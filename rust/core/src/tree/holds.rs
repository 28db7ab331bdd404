//! Who holds which blocks of a run.

use super::{Holder, LaneId, Owner, RunId, Span, Tree};

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub holder: Holder,
    pub lane: LaneId,
    pub mask: u64,
    /// Tells the age of a hold that expires. A holder has one hold per lane and stamp, and no block in two.
    pub stamp: u64,
}

impl Hold {
    pub fn span(&self) -> Span {
        Span { lane: self.lane, mask: self.mask }
    }
}

/// One owner's part of a run's holds.
pub fn owned_by(holds: &[Hold], owner: Owner) -> &[Hold] {
    let holds = &holds[holds.partition_point(|hold| hold.holder.owner() < owner)..];
    &holds[..holds.iter().take_while(|hold| hold.holder.owner() == owner).count()]
}

impl Tree {
    /// In order of holder.
    pub fn holds(&self, run: RunId) -> &[Hold] {
        &self.runs[run].holds
    }

    /// The holds of the run that a lane is beside.
    pub fn holds_beside(&self, lane: LaneId) -> &[Hold] {
        self.holds(self.run_of(lane))
    }

    /// Gives `span` to `holder` under `stamp`, and returns the part that it had already.
    pub fn hold(&mut self, holder: Holder, span: Span, stamp: u64) -> u64 {
        if span.mask == 0 {
            return 0;
        }
        let run = self.run_of(span.lane);
        let holds = &mut self.runs[run].holds;
        let mut at = holds.partition_point(|hold| hold.holder < holder);
        let (mut had, mut added) = (0, false);
        while let Some(hold) = holds.get_mut(at).filter(|hold| hold.holder == holder) {
            if hold.lane == span.lane {
                had |= hold.mask & span.mask;
                added |= hold.stamp == stamp;
                hold.mask = if hold.stamp == stamp { hold.mask | span.mask } else { hold.mask & !span.mask };
            }
            if hold.mask == 0 {
                holds.remove(at);
            } else {
                at += 1;
            }
        }
        if !added {
            holds.insert(at, Hold { holder, lane: span.lane, mask: span.mask, stamp });
        }
        debug_assert!(holds[at.saturating_sub(1)..].iter().take(3).is_sorted_by_key(|hold| hold.holder));
        had
    }

    /// As `hold`, for a holder whose blocks in one lane all take the newest stamp.
    pub fn hold_together(&mut self, holder: Holder, span: Span, stamp: u64) -> u64 {
        let holds = self.holds_beside(span.lane);
        let own = holds[holds.partition_point(|hold| hold.holder < holder)..].iter();
        let own = own.take_while(|hold| hold.holder == holder).filter(|hold| hold.lane == span.lane);
        let mask = own.fold(span.mask, |mask, hold| mask | hold.mask);
        self.hold(holder, Span { lane: span.lane, mask }, stamp) & span.mask
    }

    /// Takes `span` from `holder`, and returns the part that it had. What nobody holds any more is freed.
    pub fn release(&mut self, holder: Holder, span: Span) -> u64 {
        let run = self.run_of(span.lane);
        let holds = &mut self.runs[run].holds;
        let mut at = holds.partition_point(|hold| hold.holder < holder);
        let mut had = 0;
        while let Some(hold) = holds.get_mut(at).filter(|hold| hold.holder == holder) {
            if hold.lane == span.lane {
                had |= hold.mask & span.mask;
                hold.mask &= !span.mask;
            }
            if hold.mask == 0 {
                holds.remove(at);
            } else {
                at += 1;
            }
        }
        debug_assert_eq!(had & !self.lanes[span.lane].listed, 0, "whatever is held is listed");
        if had != 0 {
            if holds.spilled() && holds.len() * 2 <= holds.capacity() / 2 + 1 {
                holds.shrink_to_fit();
            }
            self.unlist_unheld(span.within(had));
            self.prune(run);
        }
        had
    }
}
