//! Takes surveys when a client asks for them, one at a time and only so often.

use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

use memtrace_profile::query::Filter;
use memtrace_profile::survey::Series;
use memtrace_tracer::survey_now;
use tonic::Status;

use super::known::Known;

/// Fresh surveys may take a tenth of the time, so each second of one is paid for by this many.
const PRICE: u32 = 10;
/// Each survey counts as at least this long.
const MIN_COST: Duration = Duration::from_millis(200);
/// They may run this far ahead of what has been paid for, which allows ten quick ones in a row.
const CREDIT: Duration = Duration::from_secs(20);

pub(crate) struct FreshSurveys {
    /// The surveys so far are paid for at this time. The lock is held while one is taken.
    paid_at: Mutex<Instant>,
}

impl FreshSurveys {
    pub(crate) fn new() -> Self {
        Self { paid_at: Mutex::new(Instant::now()) }
    }

    /// This blocks for as long as the survey takes.
    pub(super) fn take(
        &self,
        filter: &Filter,
        cgroup: Option<&str>,
        known: &Known,
    ) -> Result<Vec<Series>, Status> {
        let mut paid_at = match self.paid_at.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(Status::resource_exhausted(
                    "another fresh survey is under way. Try again in a moment",
                ));
            }
        };
        let began = Instant::now();
        if let Some(wait) = paid_at.checked_duration_since(began + CREDIT) {
            let seconds = wait.as_secs() + 1;
            return Err(Status::resource_exhausted(format!(
                "fresh surveys are limited in rate. Try again in {seconds}s"
            )));
        }
        let surveys = survey_now(filter, cgroup, known);
        *paid_at = began.max(*paid_at) + PRICE * began.elapsed().max(MIN_COST);
        surveys.map_err(|error| Status::not_found(format!("{error:#}")))
    }
}
