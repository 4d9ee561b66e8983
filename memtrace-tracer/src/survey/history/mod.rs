//! Surveys the traced processes and the watched cgroups again and again, on a thread of its own.

mod cgroup;
mod handle;
mod pace;
mod process;
mod rounds;

pub use self::handle::{Surveyor, Watch};
