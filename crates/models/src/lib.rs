//! Rekindle's checkpoints, tokenizers, chat templates and model definitions.
