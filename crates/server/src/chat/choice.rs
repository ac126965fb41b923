//! One choice of a chat completion.

use std::mem::take;

use rekindle_engine::{Event, FinishReason, Logprobs};
use serde::Serialize;
use serde_json::{Value, json};

use super::parser::{Piece, ReplyParser};
use crate::generation::{ChatLogprobs, Choice, Speller};
use crate::wire::{finish_reason, new_id};

pub struct ChatChoice {
    parser: ReplyParser,
    /// These two hold what has not been given out yet.
    pieces: Vec<Piece>,
    logprobs: Vec<(u32, Logprobs)>,
    include_reasoning: bool,
    finish_reason: Option<&'static str>,
    role_sent: bool,
    calls_sent: usize,
}

#[derive(Serialize)]
pub struct Whole {
    index: usize,
    message: Value,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Chunk {
    index: usize,
    delta: Value,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

impl ChatChoice {
    pub fn new(parser: ReplyParser, include_reasoning: bool) -> Self {
        Self {
            parser,
            pieces: Vec::new(),
            logprobs: Vec::new(),
            include_reasoning,
            finish_reason: None,
            role_sent: false,
            calls_sent: 0,
        }
    }

    fn take_pieces(&mut self) -> Vec<Piece> {
        let mut pieces = take(&mut self.pieces);
        pieces.retain(|piece| self.include_reasoning || !matches!(piece, Piece::Reasoning(_)));
        pieces
    }

    fn delta(&mut self, piece: Piece) -> Value {
        match piece {
            Piece::Reasoning(text) => json!({"reasoning_content": text}),
            Piece::Content(text) => json!({"content": text}),
            Piece::Call(name) => {
                let mut call = tool_call(name, String::new());
                call["index"] = self.calls_sent.into();
                self.calls_sent += 1;
                json!({"tool_calls": [call]})
            }
            Piece::Arguments(text) => {
                json!({"tool_calls": [{"index": self.calls_sent - 1, "function": {"arguments": text}}]})
            }
        }
    }
}

impl Choice for ChatChoice {
    const ID_PREFIX: &'static str = "chatcmpl-";
    const WHOLE_OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";
    const TELLS_PROMPT: bool = false;
    type Whole = Whole;
    type Chunk = Chunk;

    fn push(&mut self, event: Event, _: &Speller) {
        match event {
            Event::Prefill(_) | Event::PromptLogprobs(_) => {}
            Event::Token(token) => {
                self.parser.push(token.id, &token.text, &mut self.pieces);
                self.logprobs.extend(token.logprobs.map(|logprobs| (token.id, logprobs)));
            }
            Event::Finished(finish) => {
                self.parser.finish(&mut self.pieces);
                let called_tools = finish.reason == FinishReason::Stop && self.parser.called_tools();
                self.finish_reason = Some(if called_tools { "tool_calls" } else { finish_reason(finish.reason) });
            }
        }
    }

    fn take_chunks(&mut self, index: usize, speller: &Speller) -> Vec<Chunk> {
        let chunk = |delta| Chunk { index, delta, logprobs: None, finish_reason: None };
        let mut chunks: Vec<Chunk> = self.take_pieces().into_iter().map(|piece| chunk(self.delta(piece))).collect();
        if let Some(logprobs) = ChatLogprobs::of(&take(&mut self.logprobs), speller) {
            match chunks.last_mut() {
                Some(last) => last.logprobs = Some(logprobs),
                None => chunks.push(Chunk { logprobs: Some(logprobs), ..chunk(json!({})) }),
            }
        }
        if self.finish_reason.is_some() {
            chunks.push(Chunk { finish_reason: self.finish_reason, ..chunk(json!({})) });
        }
        // The role waits for the first token, because load generators time the first chunk.
        if !self.role_sent && !chunks.is_empty() {
            self.role_sent = true;
            chunks.insert(0, chunk(json!({"role": "assistant", "content": ""})));
        }
        chunks
    }

    fn into_whole(mut self, index: usize, speller: &Speller) -> Whole {
        let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
        for piece in self.take_pieces() {
            match piece {
                Piece::Reasoning(text) => reasoning += &text,
                Piece::Content(text) => content += &text,
                Piece::Call(name) => calls.push((name, String::new())),
                Piece::Arguments(text) => calls.last_mut().expect("arguments follow their call").1 += &text,
            }
        }
        let content = (calls.is_empty() || !content.is_empty()).then_some(content);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into_iter().map(|(name, arguments)| tool_call(name, arguments)).collect();
        }
        Whole { index, message, logprobs: ChatLogprobs::of(&self.logprobs, speller), finish_reason: self.finish_reason }
    }
}

fn tool_call(name: String, arguments: String) -> Value {
    json!({"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}})
}
