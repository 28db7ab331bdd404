//! The CPU time of one thread.

use std::time::Duration;

pub struct ThreadClock(libc::clockid_t);

impl ThreadClock {
    pub const CURRENT: Self = Self(libc::CLOCK_THREAD_CPUTIME_ID);

    pub fn of<T>(thread: &std::thread::JoinHandle<T>) -> Self {
        use std::os::unix::thread::JoinHandleExt;
        let mut clock = 0;
        // SAFETY: the handle keeps the thread's id valid, and `clock` is there to be written.
        assert_eq!(unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) }, 0);
        Self(clock)
    }

    pub fn time(&self, work: impl FnOnce()) -> Duration {
        let start = self.now();
        work();
        self.now() - start
    }

    fn now(&self) -> Duration {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` is there to be written.
        assert_eq!(unsafe { libc::clock_gettime(self.0, &mut now) }, 0);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    }
}
