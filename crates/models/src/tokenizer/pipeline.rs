//! The library's stages of tokenization, run with a chosen set of added tokens.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, AddedVocabulary, Model, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizer,
    PreTokenizerWrapper,
};

use crate::{Error, Result};

/// The added tokens that a text may spell. All others stay text.
pub(super) struct Lexicon {
    vocabulary: AddedVocabulary,
    /// From the ids that `vocabulary` chose to the model's.
    ids: HashMap<u32, u32>,
}

impl Lexicon {
    pub fn new(
        library: &tokenizers::Tokenizer,
        tokens: impl Iterator<Item = (u32, AddedToken)>,
    ) -> tokenizers::Result<Self> {
        let (ids, tokens): (Vec<_>, Vec<_>) = tokens.unzip();
        let mut vocabulary = AddedVocabulary::new();
        vocabulary.add_tokens(tokens.clone(), library.get_model(), library.get_normalizer())?;
        let chosen = |token: &AddedToken| vocabulary.get_vocab().get(&token.content).copied();
        let ids = tokens.iter().zip(ids).filter_map(|(token, id)| Some((chosen(token)?, id))).collect();
        Ok(Self { vocabulary, ids })
    }
}

/// What a text passes before the model cuts it into tokens.
pub(super) struct Pipeline {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
}

impl Pipeline {
    /// For the start of a text, where some tokenizers add a space.
    pub fn opening(library: &tokenizers::Tokenizer) -> Self {
        Self { normalizer: library.get_normalizer().cloned(), pre_tokenizer: library.get_pre_tokenizer().cloned() }
    }

    /// For text that follows other text directly.
    pub fn continuing(library: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        Ok(Self {
            normalizer: without_prefix(library.get_normalizer())?,
            pre_tokenizer: without_prefix(library.get_pre_tokenizer())?,
        })
    }

    pub fn encode(
        &self,
        library: &tokenizers::Tokenizer,
        is_special: impl Fn(u32) -> bool,
        lexicon: &Lexicon,
        text: &str,
    ) -> Result<Vec<u32>> {
        let mut words = lexicon.vocabulary.extract_and_normalize(self.normalizer.as_ref(), text);
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer.pre_tokenize(&mut words).map_err(tokenize_error)?;
        }
        let tokenize = |word: &str| library.get_model().tokenize(word).map_err(tokenize_error);
        let mut ids = Vec::new();
        for (word, _, added) in words.get_splits(OffsetReferential::Original, OffsetType::None) {
            if let Some(added) = added {
                ids.extend(added.iter().map(|token| lexicon.ids[&token.id]));
                continue;
            }
            for token in tokenize(word)? {
                if !is_special(token.id) {
                    ids.push(token.id);
                    continue;
                }
                // Some vocabularies can merge their way to a special token.
                for character in word.get(token.offsets.0..token.offsets.1).unwrap_or(&token.value).chars() {
                    ids.extend(tokenize(character.encode_utf8(&mut [0; 4]))?.iter().map(|token| token.id));
                }
            }
        }
        Ok(ids)
    }
}

/// A copy of a stage, and of the stages within it, that adds no space before a text.
fn without_prefix<Stage: Serialize + DeserializeOwned>(stage: Option<&Stage>) -> serde_json::Result<Option<Stage>> {
    fn disable(stage: &mut Value) {
        match stage["type"].as_str() {
            Some("Prepend") => *stage = json!({"type": "Sequence", "normalizers": []}),
            Some("Metaspace") => stage["prepend_scheme"] = "never".into(),
            Some("ByteLevel") => stage["add_prefix_space"] = false.into(),
            Some("Sequence") => {
                let lists = stage.as_object_mut().into_iter().flat_map(|fields| fields.values_mut());
                lists.filter_map(Value::as_array_mut).flatten().for_each(disable);
            }
            _ => {}
        }
    }
    let mut stage = serde_json::to_value(stage)?;
    disable(&mut stage);
    serde_json::from_str(&stage.to_string())
}

pub(super) fn tokenize_error(error: tokenizers::Error) -> Error {
    Error::Tokenize(error.to_string())
}
