//! The crate against what transformers computes (see `scripts/make_fixtures.py`), and against bad input.

mod bad_input;
mod drafters;
mod families;
mod fingerprint;
mod fixture;
mod gguf;
mod hub;
mod hybrids;
mod mock_hub;
mod mtp;
mod parity;
mod rope_settings;
mod sequence;
mod stored_bits;
mod templates;
mod tokenizers;
