//! Decisions on small random checkpoints: against their references, alone against batched, and with bad input.

mod bad_input;
mod chat;
mod encoders;
mod exact;
mod support;
