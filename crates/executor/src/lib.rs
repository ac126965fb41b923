//! Runs Rekindle's planned steps on a back end.
