//! Chooses which processes to trace, now and as they come, on a thread of its own.

mod cgroups;
mod growth;
mod kubernetes;
mod meter;
mod options;
mod rules;
mod selector;

pub(crate) use self::kubernetes::Pods;
pub(crate) use self::options::Options;
pub(crate) use self::rules::Rules;
pub(crate) use self::selector::start;
