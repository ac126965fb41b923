//! The log on standard error, and `RUST_LOG`.

use std::env;
use std::io::{self, IsTerminal};

use tracing_subscriber::filter::{LevelFilter, Targets, filter_fn};
use tracing_subscriber::prelude::*;

use super::stderr::Stderr;

/// The target of every event of this workspace starts with this.
const OWN_TARGETS: &str = "rekindle";

pub fn init() {
    let setting = env::var_os("RUST_LOG").unwrap_or_default();
    let levels = parse_levels(&setting.to_string_lossy());
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_target(false).without_time();
    // A line that cannot be written is dropped. Reporting that on standard error would panic.
    let lines = lines.with_ansi(io::stderr().is_terminal()).log_internal_errors(false);
    // Dependencies stay silent at every level, because their events may quote a request's text or a store's key.
    let only_own = filter_fn(|event| event.target().starts_with(OWN_TARGETS));
    tracing_subscriber::registry().with(lines).with(only_own).with(levels.clone().unwrap_or(default_levels())).init();
    // Other programs read this variable too, so a value that is meant for them must not stop this one.
    if let Err(reason) = levels {
        tracing::warn!(
            "ignoring RUST_LOG={setting:?}: {reason}; give a level such as debug, or a list such as \
             warn,rekindle::requests=info"
        );
    }
}

fn default_levels() -> Targets {
    Targets::new().with_default(LevelFilter::INFO)
}

/// Targets that `setting` does not name keep the default level.
fn parse_levels(setting: &str) -> Result<Targets, String> {
    let mut levels = default_levels();
    for directive in setting.split(',').map(str::trim).filter(|directive| !directive.is_empty()) {
        let parsed: Targets = directive.parse().map_err(|error| format!("{error}"))?;
        levels = match parsed.default_level() {
            Some(level) => levels.with_default(level),
            None if directive.contains('=') || directive.starts_with(OWN_TARGETS) => levels.with_targets(parsed),
            // `Targets` takes any other word, such as a misspelled level, for the name of a crate.
            None => return Err(format!("{directive} is not off, error, warn, info, debug or trace")),
        };
    }
    Ok(levels)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn a_setting_changes_only_the_targets_that_it_names() {
        let most_verbose = |setting, target| {
            let levels = parse_levels(setting).unwrap();
            let all = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
            all.into_iter().find(|level| levels.would_enable(target, level))
        };
        for (setting, requests, engine) in [
            ("", Some(Level::INFO), Some(Level::INFO)),
            ("debug,", Some(Level::DEBUG), Some(Level::DEBUG)),
            ("rekindle::requests=off", None, Some(Level::INFO)),
            ("WARN, rekindle::requests=info", Some(Level::INFO), Some(Level::WARN)),
            ("rekindle_engine", Some(Level::INFO), Some(Level::TRACE)),
            ("other_program=trace", Some(Level::INFO), Some(Level::INFO)),
        ] {
            let found = (most_verbose(setting, "rekindle::requests"), most_verbose(setting, "rekindle_engine::worker"));
            assert_eq!(found, (requests, engine), "{setting}");
        }
    }
}
