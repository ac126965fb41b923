//! The three ways to answer a question about the files.

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use rekindle_chat::{Chat, ChatEvent, ChatRequest, Message, Prepared, Role};
use rekindle_documents::{Citation, Reading};
use rekindle_engine::{Engine, Request};
use rekindle_handoff::{Context, Source};
use serde::Serialize;

use super::plan::{Case, Plan};

/// Scored questions are asked so many at a time, which changes no answer.
const CLIENTS: usize = 16;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Way {
    /// The model reads the whole of the file that has the answer.
    RightFile,
    /// The best sections of the same search are pasted into one prompt.
    Pasted,
    /// As `rekindle ask` does for a folder.
    Sections,
}

#[derive(Serialize)]
pub(super) struct Outcome {
    pub question: String,
    pub answer: String,
    pub is_right: bool,
    /// Whether the right file is among the sources.
    pub has_right_file: bool,
    pub tokens_read: usize,
}

pub(super) struct FirstToken {
    /// From the question, the search included.
    pub seconds: f64,
    /// From the start of a new process.
    pub since_start: Option<f64>,
    pub tokens_read: usize,
}

pub(super) struct Answerer<'a> {
    chat: Chat,
    searched: Context,
    plan: &'a Plan,
}

impl<'a> Answerer<'a> {
    pub fn new(engine: Engine, plan: &'a Plan) -> Result<Self> {
        let chat = Chat::new(engine);
        Ok(Self { searched: Context::of_files(chat.agent(), plan.files.clone(), Reading::Sections)?, chat, plan })
    }

    pub fn engine(&self) -> &Engine {
        self.chat.agent().engine()
    }

    /// Has the model read every section, as enough questions would.
    pub fn read_sections(&self) -> Result<()> {
        for section in self.plan.files.section_ids() {
            let opening = self.searched.of_passage(&self.plan.files.passage(section), "")?.opening();
            self.engine().submit(opening.request(Request { max_tokens: Some(0), ..Request::default() }))?.wait()?;
        }
        Ok(self.engine().flush()?)
    }

    pub fn answer_all(&self, way: Way, max_tokens: usize) -> Result<Vec<Outcome>> {
        let (cases, outcomes) = (Mutex::new(self.plan.scored.iter().enumerate()), Mutex::new(Vec::new()));
        let next = || cases.lock().expect("no thread panics with the lock").next();
        let client = || {
            while let Some((index, case)) = next() {
                let outcome = self.answer(way, case, max_tokens);
                outcomes.lock().expect("no thread panics with the lock").push((index, outcome));
            }
        };
        thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(client))));
        let mut outcomes = outcomes.into_inner().expect("no thread panics with the lock");
        outcomes.sort_by_key(|(index, _)| *index);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    pub fn first_token(&self, way: Way, case: &Case) -> Result<FirstToken> {
        self.engine().flush()?;
        let start = Instant::now();
        let Outcome { tokens_read, .. } = self.answer(way, case, 1)?;
        Ok(FirstToken { seconds: start.elapsed().as_secs_f64(), since_start: None, tokens_read })
    }

    fn answer(&self, way: Way, Case { file, question }: &Case, max_tokens: usize) -> Result<Outcome> {
        let files = &self.plan.files;
        let document = |text: &str| Context::of(self.chat.agent(), Source::document(text)?);
        let right_path = &files.files()[*file].path;
        let is_right_file = |source: &Citation| source.path == *right_path;
        let (context, mut has_right_file) = match way {
            Way::RightFile => (document(files.files()[*file].text())?, true),
            Way::Sections => (self.searched.clone(), false),
            Way::Pasted => {
                let (text, sections) = self.plan.pasted(question);
                (document(&text)?, sections.iter().any(|&section| is_right_file(&files.cite(section))))
            }
        };
        // Pasted passages have a prefix cache of their own, and gain nothing from the sections that were read apart.
        let cache_salt = (way == Way::Pasted).then(|| "pasted".to_owned());
        let Prepared { request, mut parser, .. } = self.chat.prepare(ChatRequest {
            messages: vec![Message::new(Role::User, &question.text)],
            context: Some(context),
            settings: Request { max_tokens: Some(max_tokens), cache_salt, ..Request::default() },
            ..ChatRequest::default()
        })?;
        let (mut answer, mut tokens_read) = (String::new(), 0);
        for event in self.engine().submit(request)? {
            for event in parser.push(&event?) {
                match event {
                    ChatEvent::Text(text) => answer += &text,
                    ChatEvent::Finished(outcome) => {
                        tokens_read = outcome.usage.prompt_tokens - outcome.usage.cached_tokens;
                        has_right_file |= outcome.sources.iter().flatten().any(is_right_file);
                    }
                    _ => {}
                }
            }
        }
        let is_right = question.is_answered_by(&answer);
        Ok(Outcome { question: question.text.clone(), answer, is_right, has_right_file, tokens_read })
    }
}
