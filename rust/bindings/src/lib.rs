//! `kvconductor._core`. Its stub file documents it.

mod clock;
mod errors;
mod index;
mod integers;
mod matches;
mod render;
mod routing;

use pyo3::prelude::*;

/// A flat struct as Python would show it.
fn as_call(fields: &impl std::fmt::Debug) -> String {
    format!("{fields:?}").replace(": ", "=").replace(" { ", "(").replace(" }", ")")
}

#[pymodule(name = "_core", gil_used = true)]
mod core_module {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::errors::{InvalidInputError, LimitExceededError, SnapshotError, UnknownModelError};
    #[pymodule_export]
    use crate::index::{EventBatch, Index};
    #[pymodule_export]
    use crate::integers::{block_hashes, pack_hashes, pack_tokens};
    #[pymodule_export]
    use crate::matches::{Match, Matches, decode_matches};
    #[pymodule_export]
    use crate::render::{LocalRenderer, Request};
    #[pymodule_export]
    use crate::routing::{Candidates, Formula, Load};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        pyo3::types::PyMapping::register::<Matches>(module.py())?;
        crate::errors::add_http_statuses(module.py())?;
        module.add(
            "INDEX_DEFAULTS",
            pythonize::pythonize(module.py(), &kvconductor_core::Config::default())?,
        )?;
        let tier_names = std::collections::BTreeMap::from(kvconductor_core::TIER_NAMES);
        module.add("TIER_NAMES", pythonize::pythonize(module.py(), &tier_names)?)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
