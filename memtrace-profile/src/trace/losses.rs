//! Counts of the events that the tracer could not record.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A kind of event that the tracer can fail to record. docs/figures.md says what each does to a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Loss {
    Allocations,
    Frees,
    Stacks,
    MappingCalls,
    CpuSamples,
    ProcessEvents,
}

impl Loss {
    pub const ALL: [Self; 6] = [
        Self::Allocations,
        Self::Frees,
        Self::Stacks,
        Self::MappingCalls,
        Self::CpuSamples,
        Self::ProcessEvents,
    ];

    /// The name of this kind in JSON, the store, gRPC and the Prometheus metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Allocations => "allocations",
            Self::Frees => "frees",
            Self::Stacks => "stacks",
            Self::MappingCalls => "mapping_calls",
            Self::CpuSamples => "cpu_samples",
            Self::ProcessEvents => "process_events",
        }
    }
}

/// How many events of each kind were lost.
///
/// The counts are kept by name, because a newer daemon or recording may have a kind that this version
/// has no [`Loss`] for. Such a count is still summed and shown, and still keeps a report from being
/// called exact.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Losses(BTreeMap<String, u64>);

impl Losses {
    /// Counts `count` more losses of one kind. A count of 0 adds no entry.
    pub fn add(&mut self, loss: Loss, count: u64) {
        self.add_named(loss.name(), count);
    }

    /// Adds all the counts of `other`, including those of unknown kinds.
    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(name, count)| self.add_named(name, count));
    }

    pub fn get(&self, loss: Loss) -> u64 {
        self.0.get(loss.name()).copied().unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The name and count of each kind that was lost, known or not, in alphabetical order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &count)| (name.as_str(), count))
    }

    /// Takes counts as another program names them, which may include kinds that this version lacks.
    pub fn from_names(counts: impl IntoIterator<Item = (String, u64)>) -> Self {
        let mut losses = Self::default();
        counts.into_iter().for_each(|(name, count)| losses.add_named(&name, count));
        losses
    }

    fn add_named(&mut self, name: &str, count: u64) {
        if count > 0 {
            let total = self.0.entry(name.to_owned()).or_default();
            *total = total.saturating_add(count);
        }
    }
}

impl FromIterator<(Loss, u64)> for Losses {
    fn from_iter<I: IntoIterator<Item = (Loss, u64)>>(counts: I) -> Self {
        let mut losses = Self::default();
        counts.into_iter().for_each(|(loss, count)| losses.add(loss, count));
        losses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_has_the_released_names_in_alphabetical_order() {
        let losses: Losses = Loss::ALL.into_iter().zip(1..).collect();
        assert_eq!(
            serde_json::to_string(&losses).unwrap(),
            r#"{"allocations":1,"cpu_samples":5,"frees":2,"mapping_calls":4,"process_events":6,"stacks":3}"#
        );
    }

    #[test]
    fn a_count_of_zero_is_no_loss() {
        assert!(Losses::from_iter([(Loss::Frees, 0)]).is_empty());
    }

    #[test]
    fn a_kind_from_a_newer_version_is_read_summed_and_written_again() {
        let mut losses: Losses = serde_json::from_str(r#"{"frees":1,"pool_resets":2}"#).unwrap();
        losses.merge(&losses.clone());
        assert_eq!(losses.get(Loss::Frees), 2);
        assert_eq!(serde_json::to_string(&losses).unwrap(), r#"{"frees":2,"pool_resets":4}"#);
    }
}
