//! The part of a router that visits every worker for every prompt.

mod candidates;
mod rule;

pub use self::candidates::{Candidates, Offer};
pub use self::rule::{Affinity, Load, Rule};
