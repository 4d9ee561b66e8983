//! The runtimes that memtrace knows. To add one, add a row.

use super::hotspot;
use super::kind::Detector;

pub(super) const DETECTORS: &[Detector] = &[hotspot::DETECTOR];

/// Inspecting a file keeps the addresses of the variables whose names begin with one of these.
pub(crate) fn variable_prefixes() -> Vec<&'static str> {
    DETECTORS.iter().map(|detector| detector.variable_prefix).collect()
}
