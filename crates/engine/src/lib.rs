//! Rekindle's scheduler and request lifecycle.
