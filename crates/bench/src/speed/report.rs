//! The results of `bench speed`, for people.

use std::iter::repeat;

use super::drafting::{Comparison, Timed};
use super::results::{Compared, Memory, PeerIdentity, Point, Results, Speed};
use crate::method::{Ceilings, Goal};
use crate::report::{Bars, Chart, Report, Series, Subject, Table, megabytes};

impl Report for Results {
    const NAME: &str = "speed";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let mut headings = vec!["work", "blocks", "p50 ms", "p95 ms", "tokens/s", "of ceiling"];
        for peer in &self.peers {
            headings.extend([peer.name.as_str(), "ratio", "95% interval", "goal"]);
        }
        let all = self
            .points
            .iter()
            .map(|point| cells(point, &self.peers))
            .chain(self.drafting.iter().flat_map(drafting_cells));
        let rows =
            all.map(|cells| cells.into_iter().chain(repeat(String::new())).take(headings.len()).collect()).collect();
        Table { headings: headings.into_iter().map(String::from).collect(), rows }
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![
            describe_ceilings(&self.ceilings),
            format!("Load: {:.2} s{}.", self.load.seconds, judged(self.load.goal, |limit| format!("{limit} s"))),
            describe_memory(&self.memory),
        ];
        if self.replies_checked > 0 {
            notes.push(format!("Outputs: all {} replies equal those of the same request alone.", self.replies_checked));
        }
        notes.extend(self.drafting.iter().map(describe_drafting));
        notes.extend(self.peers.iter().map(describe_peer));
        notes
    }

    fn chart(&self) -> impl Chart {
        if self.points.is_empty() {
            let bar = |one: &Comparison| Some((one.ratio, format!("{:.1} tokens/s", one.on.tokens_per_second)));
            let series = vec![Series { name: "Rekindle".into(), bars: self.drafting.iter().map(bar).collect() }];
            let groups = self.drafting.iter().map(|one| one.name.clone()).collect();
            return Bars { axis: "times as fast as without drafting", full_scale: 1.0, groups, series };
        }
        let series = |name: &str, side: &dyn Fn(&Point) -> Option<&Speed>| {
            let bar = |speed: &Speed| (100.0 * speed.ceiling_share, format!("{:.1} tokens/s", speed.tokens_per_second));
            Series { name: name.into(), bars: self.points.iter().map(|point| side(point).map(bar)).collect() }
        };
        let ours = series("Rekindle", &|point| Some(&point.rekindle));
        let theirs = self.peers.iter().map(|peer| series(&peer.name, &|point| Some(&point.against(peer)?.speed)));
        Bars {
            axis: "% of the ceiling measured in this run",
            full_scale: 100.0,
            groups: self.points.iter().map(|point| point.name.clone()).collect(),
            series: [ours].into_iter().chain(theirs).collect(),
        }
    }
}

fn cells(point: &Point, peers: &[PeerIdentity]) -> Vec<String> {
    let Point { name, blocks, rekindle: ours, .. } = point;
    let own = [
        name.clone(),
        blocks.to_string(),
        format!("{:.1}", ours.p50_ms),
        format!("{:.1}", ours.p95_ms),
        format!("{:.1}", ours.tokens_per_second),
        format!("{:.0}%{}", 100.0 * ours.ceiling_share, judged(point.goal, |share| format!("{:.0}%", 100.0 * share))),
    ];
    let compared = peers.iter().flat_map(|peer| point.against(peer).map(compared_cells).unwrap_or_default());
    own.into_iter().chain(compared).collect()
}

fn compared_cells(Compared { speed, ratio, ratio_percentile95, goal, .. }: &Compared) -> [String; 4] {
    let verdict = goal.map(|goal| {
        let by_ceiling = goal.met && *ratio < goal.target;
        format!("{}× {}{}", goal.target, goal.verdict(), if by_ceiling { " by ceiling" } else { "" })
    });
    [
        format!("{:.1}", speed.tokens_per_second),
        format!("{ratio:.2}×"),
        ratio_percentile95.map(|[low, high]| format!("{low:.2}–{high:.2}")).unwrap_or_default(),
        verdict.unwrap_or_default(),
    ]
}

fn drafting_cells(Comparison { name, blocks, on, off, .. }: &Comparison) -> [Vec<String>; 2] {
    [("off", off), ("on", on)].map(|(state, Timed { p50_ms, p95_ms, tokens_per_second, .. })| {
        let figures = [p50_ms, p95_ms, tokens_per_second].map(|figure| format!("{figure:.1}"));
        [format!("{name}, drafting {state}"), blocks.to_string()].into_iter().chain(figures).collect()
    })
}

fn describe_drafting(Comparison { name, tokens, on, ratio, ratio_percentile95, goal, .. }: &Comparison) -> String {
    let interval = ratio_percentile95.map(|[low, high]| format!(", {low:.2}–{high:.2}")).unwrap_or_default();
    let goal = judged(*goal, |target| format!("{target}×"));
    format!("Drafting, {name}: {ratio:.2}×{interval}{goal}, with the same {tokens} tokens in {} steps.", on.steps)
}

fn judged(goal: Option<Goal>, show: impl Fn(f64) -> String) -> String {
    goal.map(|goal| format!(" (goal of {} {})", show(goal.target), goal.verdict())).unwrap_or_default()
}

fn describe_ceilings(ceilings: &Ceilings) -> String {
    let (read, products) = (ceilings.read_bytes_per_second / 1e9, ceilings.flops_per_second / 1e9);
    let copy = ceilings.host_to_device_bytes_per_second.map(|rate| format!(", host to device {:.1} GB/s", rate / 1e9));
    format!("Ceilings: reading {read:.1} GB/s, products {products:.0} GFLOP/s{}.", copy.unwrap_or_default())
}

fn describe_memory(memory: &Memory) -> String {
    let peak = memory.peak_bytes.map_or("unknown".into(), |peak| megabytes(peak as f64));
    let [weights, kv] = [memory.weight_bytes, memory.kv_bytes].map(|bytes| megabytes(bytes as f64));
    format!("Peak host memory: {peak}{}, with weights of {weights} and KV of {kv}.", judged(memory.goal, megabytes))
}

fn describe_peer(peer: &PeerIdentity) -> String {
    let agreement = match peer.agreed_tokens {
        None => "It gives no output to compare.".into(),
        Some(0) => "Its output was not compared, because the first token is a close call or not plain text.".into(),
        Some(tokens) => format!("Its first {tokens} greedy tokens agree with Rekindle's."),
    };
    format!("{}, in tokens/s: {}. {agreement}", peer.name, peer.description)
}
