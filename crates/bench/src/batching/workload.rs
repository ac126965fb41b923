//! The points that are timed, and the states and questions behind them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rekindle_decide::{Answer, Decider, Job, MAX_QUESTIONS, Prepared, QuestionType, Questions, State};
use serde_json::{Map, Value, json};

use crate::http::fresh_salt;
use crate::text::PASSAGES;

const ENCODER_POINTS: &str = "choice-l256-q1 choice-l256-q8 choice-l256-q16 choice-l256-q32 choice-l1024-q1 \
                              choice-l1024-q8 choice-l1024-q32 multicontext-choice-32";
const CHAT_POINTS: &str = "noul-l512-q16";
/// The length of a row in the points that have many states.
const MULTICONTEXT_TOKENS: usize = 128;

const QUESTIONS: [&str; 16] = [
    "Is a boat mentioned?",
    "Does anyone bake bread?",
    "Did a service fail?",
    "Are any prices given?",
    "Was somebody hurt?",
    "Is the tone friendly?",
    "Does it name a city?",
    "Would a child follow it?",
    "Has the problem been solved?",
    "Is any action needed?",
    "Are there instructions?",
    "Does the weather matter?",
    "Was money lost?",
    "Could it be published?",
    "Is a time of day given?",
    "Do animals appear?",
];

/// For an encoder, `tokens` is the length of the longest row. For a chat model, it is that of the state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Point {
    pub(super) kind: QuestionType,
    pub(super) tokens: usize,
    pub(super) questions: usize,
    pub(super) states: usize,
}

impl Point {
    /// An encoder's are those of Decision-1.0's own batching report that its rows can hold.
    pub(super) fn defaults(decider: &Decider) -> Vec<Self> {
        let names = if decider.encoder().is_some() { ENCODER_POINTS } else { CHAT_POINTS };
        let points = names.split(' ').map(|name| name.parse::<Self>().expect("the name is valid"));
        points.filter(|point| decider.encoder().is_none() || point.tokens <= decider.context_length()).collect()
    }
}

impl FromStr for Point {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let kind = |name| QuestionType::ALL.into_iter().find(|kind| kind.name() == name);
        let count = |digits: &str, most| digits.parse().ok().filter(|count| (1..=most).contains(count));
        let point = || match name.split('-').collect::<Vec<_>>()[..] {
            ["multicontext", name, states] => {
                let states = count(states, MAX_QUESTIONS)?;
                Some(Self { kind: kind(name)?, tokens: MULTICONTEXT_TOKENS, questions: 1, states })
            }
            [name, tokens, questions] => Some(Self {
                kind: kind(name)?,
                tokens: count(tokens.strip_prefix('l')?, 1 << 20)?,
                questions: count(questions.strip_prefix('q')?, MAX_QUESTIONS)?,
                states: 1,
            }),
            _ => None,
        };
        point().ok_or_else(|| "expected a name like choice-l256-q8, noul-l512-q16 or multicontext-choice-32".into())
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.states {
            1 => write!(f, "{}-l{}-q{}", self.kind.name(), self.tokens, self.questions),
            states => write!(f, "multicontext-{}-{states}", self.kind.name()),
        }
    }
}

pub(super) struct Workload {
    pub point: Point,
    questions: Vec<(String, Value)>,
    states: Vec<String>,
}

/// A workload, cut into calls that follow each other. Each has its questions as JSON, and its states.
pub(super) struct Calls(Vec<(String, Vec<Value>)>);

fn question(kind: QuestionType, index: usize) -> Value {
    let instructions = match (QUESTIONS[index % QUESTIONS.len()], index / QUESTIONS.len()) {
        (question, 0) => question.to_owned(),
        (question, round) => format!("In part {round}: {question}"),
    };
    let criteria = match kind {
        QuestionType::Choice => json!({"clearly": null, "partly": "in passing", "never": null}),
        QuestionType::Noul => Value::Null,
        QuestionType::Score => json!(["no", "perhaps", "yes"]),
    };
    json!({"type": kind.name(), "instructions": instructions, "criteria": criteria})
}

fn as_json(questions: &[(String, Value)]) -> String {
    Value::Object(Map::from_iter(questions.iter().cloned())).to_string()
}

fn prepare(decider: &Decider, questions: &str) -> Result<Prepared> {
    Ok(decider.prepare(Questions::parse(questions)?, false)?)
}

/// The longest run of the passages, from this word on, that has at most `tokens` tokens.
fn text(decider: &Decider, first_word: usize, tokens: usize) -> String {
    let words = PASSAGES.split_whitespace().cycle().skip(first_word).take(tokens);
    let text = words.collect::<Vec<_>>().join(" ");
    let ends: Vec<usize> = text.char_indices().map(|(at, character)| at + character.len_utf8()).collect();
    let fits = |&end: &usize| decider.tokenizer().encode_text(&text[..end]).is_ok_and(|ids| ids.len() <= tokens);
    text[..ends[ends.partition_point(fits).saturating_sub(1)]].to_owned()
}

impl Workload {
    pub fn new(decider: &Decider, point: Point) -> Result<Self> {
        let questions: Vec<_> = (0..point.questions).map(|at| (format!("q{at}"), question(point.kind, at))).collect();
        let mut state_tokens = point.tokens;
        if decider.encoder().is_some() {
            let rows = prepare(decider, &as_json(&questions))?.job(State::Content(&"a".into(), None))?.prompts();
            let longest = rows.iter().map(|row| row.tokens.len()).max().unwrap_or_default();
            state_tokens = (point.tokens + decider.tokenizer().encode_text("a")?.len()).saturating_sub(longest);
            ensure!(state_tokens > 0, "the questions of {point} alone take {longest} tokens; choose longer rows");
        }
        let states = (0..point.states).map(|index| text(decider, 13 * index, state_tokens)).collect();
        let workload = Self { point, questions, states };
        workload.jobs(decider, "").with_context(|| format!("{point} does not fit the model"))?;
        Ok(workload)
    }

    /// One job for each state, with `heading` before it.
    pub fn jobs(&self, decider: &Decider, heading: &str) -> Result<Vec<Job>> {
        let prepared = prepare(decider, &as_json(&self.questions))?;
        let job = |state| Ok(prepared.job(State::Content(&format!("{heading}{state}").into(), None))?);
        self.states.iter().map(job).collect()
    }

    /// Calls of at most this many rows. A point has either one state or one question.
    pub fn in_calls_of(&self, rows: usize) -> Calls {
        let with_states = |questions| {
            self.states.chunks(rows).map(move |states| (as_json(questions), states.iter().map(|s| json!(s)).collect()))
        };
        Calls(self.questions.chunks(rows).flat_map(with_states).collect())
    }
}

impl Calls {
    /// All the work from text to probabilities. A chat model finds nothing cached from earlier runs.
    pub fn run(&self, decider: &Decider) -> Result<Vec<Answer>> {
        let (salt, mut answers) = (fresh_salt(), Vec::new());
        for (questions, states) in &self.0 {
            let prepared = prepare(decider, questions)?;
            let jobs = states.iter().map(|state| prepared.job(State::Content(state, Some(salt.clone()))));
            for pending in decider.start(jobs.collect::<Result<_, _>>()?)? {
                answers.extend(pending.wait()?.answers);
            }
        }
        Ok(answers)
    }
}
