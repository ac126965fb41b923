//! The files and the questions.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rekindle_chat::RERANK_TOP_K;
use rekindle_documents::{Collection, Query, SectionId, TextFile};

use crate::squad::{self, Question};

pub struct Plan {
    pub(super) files: Arc<Collection>,
    /// As many for each file, in the order of the files.
    pub(super) scored: Vec<Case>,
    /// For this process and for new ones. None is asked twice, so no question's own tokens are cached.
    pub(super) timed: [Vec<Case>; 2],
    pub(super) seed: u64,
}

pub(super) struct Case {
    pub file: usize,
    pub question: Question,
}

impl Plan {
    pub fn new(squad_file: &Path, per_file: usize, timed: usize, seed: u64) -> Result<Self> {
        let (mut random, name) = (fastrand::Rng::with_seed(seed), squad_file.display());
        let (mut files, mut scored, mut unasked, mut numbers) = (Vec::new(), Vec::new(), Vec::new(), 0..);
        for (file, article) in squad::read(squad_file)?.into_iter().enumerate() {
            let text = Vec::from_iter(article.paragraphs.iter().map(|paragraph| &*paragraph.context)).join("\n\n");
            // A title in the file's name would help the search more than users' file names do.
            files.push(TextFile::new(&format!("{file:03}.txt"), &text));
            // The search's constants were chosen on XQuAD's odd questions, so only the even ones are scored.
            let questions = article.paragraphs.iter().flat_map(|paragraph| paragraph.questions()).zip(numbers.by_ref());
            let (mut even, odd): (Vec<_>, Vec<_>) = questions.partition(|(_, number)| number % 2 == 0);
            ensure!(even.len() >= per_file, "article {} of {name} has too few questions; lower --questions", file + 1);
            random.shuffle(&mut even);
            let mut cases = even.into_iter().chain(odd).map(|(question, _)| Case { file, question });
            scored.extend(cases.by_ref().take(per_file));
            unasked.extend(cases);
        }
        ensure!(unasked.len() >= 2 * timed, "{name} has only {} more questions; lower --timed", unasked.len());
        random.shuffle(&mut unasked);
        let timed = [(); 2].map(|()| unasked.drain(..timed).collect());
        Ok(Self { files: Arc::new(Collection::new(files)), scored, timed, seed })
    }

    /// The best sections of the search as one text, and which they are.
    pub(super) fn pasted(&self, question: &Question) -> (String, Vec<SectionId>) {
        let results = self.files.search(&Query::new(&question.text, &[]), RERANK_TOP_K);
        let sections = Vec::from_iter(results.iter().map(|result| result.section));
        let passages = Vec::from_iter(sections.iter().map(|&section| self.files.passage(section))).join("\n\n");
        (if sections.is_empty() { "Nothing was found.".to_owned() } else { passages }, sections)
    }
}
