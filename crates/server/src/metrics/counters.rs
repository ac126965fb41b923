//! Writes counters that are read at each scrape.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeCounterValue, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;

/// One counter for each value of `label`.
pub fn counters<N: EncodeCounterValue>(
    encoder: &mut DescriptorEncoder,
    (name, help): (&str, &str),
    label: &str,
    series: impl IntoIterator<Item = (String, N)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    series
        .into_iter()
        .try_for_each(|(value, count)| ConstCounter::new(count).encode(family.encode_family(&[(label, value)])?))
}
