//! Why a call was refused. Messages name the field and never quote a token or a salt.

use std::fmt::Display;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{field}: more than the {limit} that {setting} allows")]
    Limit { field: &'static str, setting: &'static str, limit: usize },
    #[error("no indexer for model={model} tenant={tenant}")]
    UnknownModel { model: String, tenant: String },
    #[error("{0}")]
    Snapshot(String),
}

impl Error {
    pub fn field(field: impl Display, fault: impl Display) -> Self {
        Self::Invalid(format!("{field}: {fault}"))
    }

    /// The status with which every route refuses it.
    pub fn http_status(&self) -> u16 {
        match self {
            Self::Invalid(_) | Self::Snapshot(_) => 400,
            Self::UnknownModel { .. } => 404,
            Self::Limit { .. } => 413,
        }
    }

    pub(crate) fn damaged(fault: impl Display) -> Self {
        Self::Snapshot(format!("the snapshot is damaged: {fault}"))
    }
}

/// Refuses a snapshot that breaks an invariant.
pub(crate) fn sound(holds: bool, fault: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::damaged(fault)) }
}
