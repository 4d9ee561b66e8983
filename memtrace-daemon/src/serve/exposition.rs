//! Hands the figures of one scrape to `prometheus-client`, which writes them in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
pub(super) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

/// The names and values of the labels of one series.
pub(super) type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    /// A sum that only grows. Its name gets the suffix `_total`.
    Counter,
    Gauge,
}

/// All the series of one metric.
#[derive(Debug)]
pub(super) struct Family {
    pub(super) kind: Kind,
    /// The metric's name, without the prefix `memtrace_`.
    pub(super) name: &'static str,
    pub(super) help: &'static str,
    pub(super) series: Vec<(Labels, f64)>,
}

impl Collector for Family {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Counter => MetricType::Counter,
            Kind::Gauge => MetricType::Gauge,
        };
        let mut family = encoder.encode_descriptor(self.name, self.help, None, kind)?;
        self.series.iter().try_for_each(|(labels, value)| {
            encode_value(self.kind, *value, family.encode_family(labels)?)
        })
    }
}

/// A whole number is written as `7` and not as `7.0`, for the sake of scripts that read the text.
fn encode_value(kind: Kind, value: f64, series: MetricEncoder<'_>) -> fmt::Result {
    match (kind, value.fract() == 0.0) {
        (Kind::Counter, true) => ConstCounter::new(value as u64).encode(series),
        (Kind::Counter, false) => ConstCounter::new(value).encode(series),
        (Kind::Gauge, true) => ConstGauge::new(value as i64).encode(series),
        (Kind::Gauge, false) => ConstGauge::new(value).encode(series),
    }
}

/// The body of a scrape, of the type [`CONTENT_TYPE`].
pub(super) fn text(families: impl IntoIterator<Item = Family>) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("memtrace"), String::new());
    families.into_iter().for_each(|family| registry.register_collector(Box::new(family)));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any write");
    text
}
