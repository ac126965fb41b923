//! The ways of handing off that are measured, under the names that the report gives them.

use rekindle_handoff::{Codec, Method, Quantizer, Recipe, Select};

#[derive(Debug, Clone)]
pub struct Condition {
    /// Its method's code, then its options, such as `B2|bits=4`.
    pub name: String,
    /// `None` sends nothing.
    pub(super) recipe: Option<Recipe>,
    /// It is packed again for each question.
    pub(super) aware: bool,
}

/// The codes of the whole text, and of the whole KV in memory and through a file.
pub(super) const TEXT: &str = "A1";
pub(super) const IN_MEMORY: &str = "B0";
pub(super) const WHOLE_KV: &str = "B1";

const BLIND: &[bool] = &[false];
const AWARE: &[bool] = &[true];
const BOTH: &[bool] = &[false, true];

impl Condition {
    pub fn all() -> Vec<Self> {
        let mut all = vec![Self { name: "A0".to_owned(), recipe: None, aware: false }];
        // With no `ways`, a method takes no question, and its name says nothing of one.
        let mut add = |name: String, recipe: Recipe, ways: &[bool]| {
            let named = |&aware: &bool| (format!("{name}|{}", if aware { "aware" } else { "blind" }), aware);
            let variants = if ways.is_empty() { vec![(name.clone(), false)] } else { ways.iter().map(named).collect() };
            all.extend(variants.into_iter().map(|(name, aware)| Self { name, recipe: Some(recipe.clone()), aware }));
        };
        let plain = |method| Recipe { method, ..Recipe::default() };
        let within = |method, budget| Recipe { budget: Some(budget), ..plain(method) };
        let keeping = |keep, select| Recipe { keep: Some(keep), select: Some(select), ..Recipe::default() };
        let in_bits = |bits, recipe| Recipe { bits: Some(bits), ..recipe };

        add(TEXT.into(), plain(Method::Text), &[]);
        for budget in [128, 512] {
            add(format!("A2|budget_tokens={budget}"), within(Method::Truncate, budget), &[]);
        }
        for (code, method) in [("A3", Method::Extract), ("A4", Method::Summary), ("A5", Method::Notes)] {
            add(format!("{code}|budget_tokens=128"), within(method, 128), BLIND);
            add(format!("{code}|budget_tokens=512"), within(method, 512), BOTH);
        }
        let digest = Recipe { max_lookups: Some(6), max_fetch_bytes: Some(2000), ..within(Method::Digest, 512) };
        add("A6|budget_tokens=512|max_fetch_bytes=2000|max_lookups=6".into(), digest, BLIND);
        add("A7|codec=zstd".into(), Recipe { codec: Some(Codec::Zstd), ..plain(Method::Text) }, &[]);
        add("A8|budget_tokens=512".into(), within(Method::Prune, 512), BOTH);

        add(IN_MEMORY.into(), Recipe::default(), &[]);
        add(WHOLE_KV.into(), Recipe::default(), &[]);
        for (bits, group) in [(8, ""), (4, ""), (3, ""), (2, "|group_size=32")] {
            let recipe = in_bits(bits, Recipe::default());
            add(format!("B2|bits={bits}{group}"), recipe.clone(), &[]);
            if bits == 4 || bits == 2 {
                let per_token = Recipe { quantizer: Some(Quantizer::PerToken), ..recipe };
                add(format!("B2|bits={bits}{group}|keys=per_token"), per_token, &[]);
            }
        }
        for keep in [0.125, 0.25, 0.5] {
            add(format!("B3|keep_frac={keep}"), keeping(keep, Select::Recent), &[]);
        }
        add("B4|keep_frac=0.25".into(), keeping(0.25, Select::Stride), &[]);
        for (keep, ways) in [(0.125, AWARE), (0.25, BOTH), (0.5, AWARE)] {
            add(format!("B5|keep_frac={keep}"), keeping(keep, Select::Attention), ways);
        }
        let (attention, replay) = (keeping(0.25, Select::Attention), keeping(0.25, Select::Replay));
        add("B6|keep_frac=0.25".into(), Recipe { recompute: Some(0.1), ..attention.clone() }, BOTH);
        add("B9|bits=8|keep_frac=0.25|policy=attention".into(), in_bits(8, attention), AWARE);
        add("B9|bits=4|keep_frac=0.25|policy=replay".into(), in_bits(4, replay), BLIND);
        for (keep, ways) in [(0.125, BLIND), (0.25, BOTH), (0.5, BLIND)] {
            add(format!("B10|keep_frac={keep}"), keeping(keep, Select::Replay), ways);
        }
        all
    }

    /// Such as `B2`.
    pub fn code(&self) -> &str {
        self.name.split('|').next().unwrap_or_default()
    }

    /// Only the sender's own weights can receive it.
    pub fn sends_kv(&self) -> bool {
        self.recipe.as_ref().is_some_and(|recipe| recipe.method == Method::Kv)
    }

    /// Whether it is built for each question, before any, or without regard to the content.
    pub(super) fn access(&self) -> &'static str {
        match self.code() {
            _ if self.aware => "aware",
            "A0" | "A1" | "A2" | "A7" => "none",
            _ => "blind",
        }
    }
}
