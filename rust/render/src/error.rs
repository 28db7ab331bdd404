//! Why a request has no token ids. No message holds text of the request, since messages get logged.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request is malformed. The message starts with the field.
    #[error("{0}")]
    Invalid(String),
    /// The request is too large, too deep, or too much work for the template.
    #[error("{0}")]
    Limit(String),
    /// The request may be sound, but only the engine can tell its ids.
    #[error("{0}")]
    Declined(String),
}
