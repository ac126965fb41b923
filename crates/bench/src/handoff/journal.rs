//! Finished trials, one line of JSON each, so that a run can go on where it was stopped.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;

use anyhow::{Context, Result};
use rekindle_engine::Engine;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::conditions::Condition;
use super::task::{Document, Plan};
use super::trial::Trial;
use crate::report::Subject;

#[derive(Serialize, Deserialize)]
struct Line {
    /// A hash of all that the trial depends on, so that no other setting finds it.
    key: String,
    condition: String,
    #[serde(flatten)]
    trial: Trial,
}

pub(super) struct Journal {
    file: Option<File>,
    earlier: HashMap<String, Trial>,
    setting: Value,
}

impl Journal {
    pub fn open(plan: &Plan, engines: [&Engine; 2]) -> Result<Self> {
        let describe = |engine: &Engine| -> Result<_> {
            let Subject { weights, hardware, version, .. } = Subject::new(engine.model());
            Ok(json!([engine.model().fingerprint()?, weights, hardware, version]))
        };
        let setting = json!([describe(engines[0])?, describe(engines[1])?, plan.answer_tokens]);
        let Some(path) = &plan.journal else {
            return Ok(Self { file: None, earlier: HashMap::new(), setting });
        };
        let open = || -> std::io::Result<_> {
            let mut file = File::options().create(true).append(true).open(path)?;
            let text = fs::read(path)?;
            // The last line is cut if a run was killed while it wrote.
            if text.last().is_some_and(|&byte| byte != b'\n') {
                writeln!(file)?;
            }
            Ok((file, text))
        };
        let (file, text) = open().with_context(|| format!("cannot use {}", path.display()))?;
        let lines = text.split(|&byte| byte == b'\n').filter(|_| plan.resume);
        let lines = lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok());
        Ok(Self { file: Some(file), earlier: lines.map(|line| (line.key, line.trial)).collect(), setting })
    }

    pub fn recall_or_run(
        &mut self,
        document: &Document,
        condition: &Condition,
        run: impl FnOnce() -> Result<Trial>,
    ) -> Result<Trial> {
        let key = blake3::hash(json!([self.setting, document, condition.name]).to_string().as_bytes()).to_string();
        if let Some(trial) = self.earlier.get(&key) {
            return Ok(trial.clone());
        }
        let line = Line { key, condition: condition.name.clone(), trial: run()? };
        if let Some(file) = &mut self.file {
            file.write_all((serde_json::to_string(&line)? + "\n").as_bytes())?;
        }
        Ok(line.trial)
    }
}
