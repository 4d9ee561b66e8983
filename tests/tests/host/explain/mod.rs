//! `memtrace explain`, and the `leaks` that judges all growth.

mod census;
mod cgroups;
mod growth;
mod history;
mod programs;
