//! The part of a router that visits every worker, or every token, for each prompt.

mod balanced;
mod candidates;
mod formula;
mod load;
mod offer;
mod recent;
mod traffic;

pub use self::candidates::{Candidates, Choice, Request, Shortlist, Status};
pub use self::formula::{Affinity, Formula};
pub use self::load::Load;
pub use self::offer::{Entry, Offer};

/// An instance id and a data-parallel rank.
pub type Worker<'a> = (&'a str, u32);
