//! The engine, the library and the command line, on small random checkpoints.

mod bench;
mod bystanders;
mod commands;
mod decide;
mod device_failure;
mod documents;
mod drafting;
mod exact;
mod families;
mod files;
mod gpu_setup;
mod grammar;
mod handoff;
mod hybrids;
mod library;
mod mtp;
mod q8_kv;
mod quantized;
mod remote_faults;
mod soak;
mod support;
mod tiers;
mod windows;
