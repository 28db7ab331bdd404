//! `kvconductor._core`. Its stub file documents it.

mod clock;
mod errors;
mod index;
mod integers;
mod matches;

use pyo3::prelude::*;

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

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        pyo3::types::PyMapping::register::<Matches>(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
