//! Rekindle's paired benchmarks and their reports.
