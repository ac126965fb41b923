//! What the recurrent hybrids need beyond the tests of every family. `scripts/hybrid_table.py` lists their fixtures.

mod bad_input;
mod conversions;
mod sizes;
mod steps;
mod variants;
