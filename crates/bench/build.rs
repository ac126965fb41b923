//! Records the commit that is being built, for the reports. Outside a Git checkout there is none, and neither
//! is there for a copy of the sources that lies untracked in some other project's checkout.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let tracked = git(&["ls-files", "--error-unmatch", "build.rs"]);
    let Some(commit) = tracked.and_then(|_| git(&["rev-parse", "HEAD"])) else { return };
    println!("cargo::rustc-env=REKINDLE_COMMIT={commit}");
    // Cargo would take a log that does not exist for one that always changes.
    if let Some(log) = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists()) {
        println!("cargo::rerun-if-changed={log}");
    }
}
