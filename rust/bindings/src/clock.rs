//! The time that the core is given.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use kvconductor_core::Time;

/// Wall-clock time, so that a snapshot's ages hold after a restart, but advancing steadily while running.
pub fn now() -> Time {
    static START: LazyLock<(Duration, Instant)> =
        LazyLock::new(|| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
    (START.0 + START.1.elapsed()).as_millis() as Time
}

pub fn stopwatch() -> impl Fn() -> Duration {
    let start = Instant::now();
    move || start.elapsed()
}

/// Rests for as long as the work since the last rest took, so that a long sweep leaves the locks and a
/// core to queries and events.
pub fn half_pace() -> impl FnMut() {
    const LONGEST_REST: Duration = Duration::from_millis(1);
    let mut began = Instant::now();
    move || {
        std::thread::sleep(began.elapsed().min(LONGEST_REST));
        began = Instant::now();
    }
}
