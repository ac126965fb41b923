//! A text that is read once and asked about many times.

use rekindle_engine::Engine;
use rekindle_models::Frame;

use crate::{Error, Generation, Reply, Result};

/// A text prepared for questions. Make one with [`Model::document`](crate::Model::document).
///
/// Each question stands alone: it sees the document, but no earlier question or answer.
pub struct Document {
    engine: Engine,
    frame: Frame,
    /// Tokenized apart from any question, so that every question's prompt starts with these very tokens.
    tokens: Vec<u32>,
}

impl Document {
    pub(crate) fn new(engine: Engine, text: &str) -> Result<Self> {
        let model = engine.model();
        model.check_text_fits("the document", text)?;
        let text = tidy("document", text)?;
        let frame = model.chat_template()?.frame(&model.tokenizer, Default::default()).map_err(Error::invalid)?;
        let context = format!("Read this document, then answer the question after it.\n\n{text}");
        let tokens = frame.context(&model.tokenizer, &context).map_err(Error::invalid)?;
        model.check_fits("the document", tokens.len())?;
        Ok(Self { engine, frame, tokens })
    }

    /// The length of the prompt that every question shares.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// Starts reading the document ahead of the first question. The reply has no text.
    pub fn read(&self) -> Result<Reply> {
        Reply::start(&self.engine, Generation::default().max_tokens(0).request(self.tokens.clone()))
    }

    /// Starts the answer to `question`.
    pub fn ask(&self, question: &str, generation: &Generation) -> Result<Reply> {
        let model = self.engine.model();
        model.check_text_fits("the question", question)?;
        let question = format!("\n\nQuestion: {}", tidy("question", question)?);
        let question = self.frame.question(&model.tokenizer, &question).map_err(Error::invalid)?;
        let prompt = [self.tokens.as_slice(), &question].concat();
        model.check_fits("the document with this question", prompt.len())?;
        Reply::start(&self.engine, generation.request(prompt))
    }
}

/// Removes what depends on the editor that saved a text: its byte-order mark, line endings and surrounding blank space.
fn tidy(what: &str, text: &str) -> Result<String> {
    let text = text.trim_start_matches('\u{FEFF}').trim();
    if text.is_empty() {
        return Err(Error::invalid(format!("the {what} is empty")));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
