//! A server's page of Prometheus metrics.

use anyhow::Result;
use reqwest::Method;

use crate::http::{self, Client};

pub(crate) struct Metrics(pub String);

impl Metrics {
    pub fn fetch(client: &Client) -> Result<Self> {
        http::read(http::send(client.request(Method::GET, "/metrics"))?).map(Self)
    }

    /// The labels and the value of each series called `name`.
    pub fn series<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        self.0.lines().filter_map(move |line| {
            let rest = line.strip_prefix(name)?;
            let (labels, rest) = match rest.strip_prefix('{') {
                Some(labelled) => labelled.rsplit_once('}')?,
                None => ("", rest.strip_prefix(' ')?),
            };
            Some((labels, rest.split_whitespace().next()?.parse().ok()?))
        })
    }

    /// The sum over the series that have this value for this label, or over all. `None` if there is no such series.
    pub fn sum(&self, name: &str, filter: Option<(&str, &str)>) -> Option<f64> {
        let wanted = |labels| filter.is_none_or(|(key, value)| label(labels, key) == Some(value));
        self.series(name).filter(|&(labels, _)| wanted(labels)).map(|(_, value)| value).reduce(|sum, value| sum + value)
    }
}

pub(crate) fn label<'a>(labels: &'a str, key: &str) -> Option<&'a str> {
    labels.split(',').find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix("=\"")?.strip_suffix('"'))
}
