//! Times `rekindle ask` from the start of its process, which also reads the folder, indexes it and loads the model.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::answering::{FirstToken, Way};
use super::plan::{Case, Plan};
use crate::process::{Child, this_program};

pub(super) struct Asker<'a> {
    /// Its `cache` has the sections.
    scratch: &'a Path,
    model_arguments: &'a [String],
    plan: &'a Plan,
}

#[derive(Deserialize)]
struct Printed {
    prompt_tokens: usize,
    cached_tokens: usize,
    ttft_ms: f64,
}

impl<'a> Asker<'a> {
    pub fn new(scratch: &'a Path, model_arguments: &'a [String], plan: &'a Plan) -> Result<Self> {
        fs::create_dir(scratch.join("files"))?;
        for file in plan.files.files() {
            fs::write(scratch.join("files").join(&file.name), file.text())?;
        }
        Ok(Self { scratch, model_arguments, plan })
    }

    pub fn first_token(&self, way: Way, case: &Case) -> Result<FirstToken> {
        // Pasted passages have a cache of their own, and gain nothing from the sections that were read apart.
        let (source, read, cache) = match way {
            Way::Sections => ("files", "sections", "cache"),
            _ => ("pasted.txt", "whole", "cache-of-pasted"),
        };
        fs::write(self.scratch.join("pasted.txt"), self.plan.pasted(&case.question).0)?;
        let mut command = this_program()?;
        command.args(["ask", "--json", "--max-tokens=1", "--read", read]).args(self.model_arguments);
        command.arg("--cache-dir").arg(self.scratch.join(cache)).arg(format!("--cache-disk={}B", super::DISK_BYTES));
        command.arg(self.scratch.join(source)).args(["--", &case.question.text]);

        let start = Instant::now();
        let child = Child::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let mut lines = BufReader::new(child.take_pipes().context("both are piped")?.1).lines();
        let Some(line) = lines.next().transpose()? else { bail!("`rekindle ask` gave no answer") };
        let seconds = start.elapsed().as_secs_f64();
        // Its output ends once it has written its cache.
        lines.for_each(drop);
        let Printed { prompt_tokens, cached_tokens, ttft_ms } = serde_json::from_str(&line)?;
        Ok(FirstToken {
            seconds: ttft_ms / 1e3,
            since_start: Some(seconds),
            tokens_read: prompt_tokens - cached_tokens,
        })
    }
}
