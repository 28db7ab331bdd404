//! The part of a router that visits every worker, or every token, for each prompt.

mod candidates;
mod formula;
mod load;
mod offer;
mod recent;

pub use self::candidates::{Candidates, Choice, Request, Shortlist, Status};
pub use self::formula::{Affinity, Formula};
pub use self::load::Load;
pub use self::offer::Offer;

/// An instance id and a data-parallel rank.
pub type Worker<'a> = (&'a str, u32);
