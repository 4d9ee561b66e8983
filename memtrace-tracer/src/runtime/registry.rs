//! The runtimes that memtrace knows. To add one, add a row.

use super::kind::Detector;
use super::{go, hotspot, node, python};

/// The runtimes name a stack's frames in this order. Python is first, since its words count the native frames
/// as they were walked.
pub(super) const DETECTORS: &[Detector] =
    &[python::DETECTOR, hotspot::DETECTOR, go::DETECTOR, node::DETECTOR];

/// Inspecting a file keeps the addresses of the variables whose names begin with one of these.
pub(crate) fn variable_prefixes() -> Vec<&'static str> {
    DETECTORS.iter().filter_map(|detector| detector.variable_prefix).collect()
}
