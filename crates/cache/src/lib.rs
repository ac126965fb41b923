//! Rekindle's prefix index and page accounting.
