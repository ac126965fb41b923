//! Rekindle's OpenAI-compatible HTTP server.
