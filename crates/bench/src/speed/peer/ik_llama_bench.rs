//! ik_llama.cpp's `llama-bench`. It cannot wait between tests, so each run is a process. That touches the weights
//! with one token before its clock starts.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rekindle_engine::Model;

use super::gguf::{GgufTimer, Test, sizes};
use super::{Peer, Setting};
use crate::speed::{Timer, Workload};

pub struct IkLlamaBench {
    timer: GgufTimer,
    latest: Option<Test>,
}

impl IkLlamaBench {
    pub fn new(timer: &GgufTimer) -> Result<Self> {
        Ok(Self { timer: timer.checked()?, latest: None })
    }

    fn time(&mut self, [prompt, generated, depth]: [usize; 3], setting: Setting) -> Result<Duration> {
        let sizes = match depth {
            0 => format!("-p {prompt} -n {generated}"),
            _ => format!("-p 0 -n 0 -gp {depth},{generated}"),
        };
        let mut command = self.timer.command(&Vec::from_iter(sizes.split(' ')), setting);
        let program = self.timer.program.display();
        let output = command.args(["-o", "json"]).stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run {program}"))?;
        ensure!(output.status.success(), "{program} failed; see its messages above");
        let [test]: [Test; 1] =
            serde_json::from_slice(&output.stdout).with_context(|| format!("{program} did not report one test"))?;
        self.timer.check_weights(&test, setting.model)?;
        ensure!(test.avg_ns > 0, "{program} reported a time of zero");
        Ok(Duration::from_nanos(self.latest.insert(test).avg_ns))
    }
}

impl Peer for IkLlamaBench {
    fn name(&self) -> &str {
        "ik_llama.cpp"
    }

    fn description(&self) -> String {
        self.timer.describe(self.latest.as_ref())
    }

    fn continuation(&mut self, _: &[u32], _: usize, _: &Model) -> Result<Option<String>> {
        Ok(None)
    }

    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>> {
        Ok(sizes(workload).map(|sizes| Box::new(move || self.time(sizes, setting)) as Timer))
    }
}
