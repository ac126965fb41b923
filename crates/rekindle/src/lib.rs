//! An exact LLM inference engine for work that returns to the same context.
