//! A file's tokenizer and chat template, restated as `tokenizer.json` and `tokenizer_config.json` would hold them.
//!
//! GGUF stores the tokens and their merges, and only a name for how text is cut into words.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use super::header::{Header, List};
use super::pre_tokenizer::{PreTokenizer, Split};
use crate::generation_config::GGUF_KEYS;
use crate::json::Settings;
use crate::stop_tokens::{END_OF_INFILL, end_of_turn};
use crate::tokenizer::IMAGE_PLACEHOLDER;
use crate::{Result, Tokenizer};

const TOKENS: &str = "tokenizer.ggml.tokens";
/// Several times those of any published tokenizer. They bound the memory that building one takes.
const MAX_TOKENS: usize = 1 << 20;
const MAX_MERGES: usize = 1 << 21;
const MAX_STOP_TOKENS: usize = 256;
const MAX_PIECE_BYTES: usize = 128;
const MAX_TOKEN_BYTES: usize = 4096;
/// Of all tokens that are matched whole. The automaton that finds them takes hundreds of times as much.
const MAX_ADDED_BYTES: usize = 1 << 19;

/// These are special in Gemma 3's `tokenizer.json`, but not in its SentencePiece model, which converters read.
const GEMMA3_MARKERS: [&str; 5] =
    ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", IMAGE_PLACEHOLDER];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal,
    Control,
    /// Matched whole, but not special, such as `<think>`.
    Added,
    Byte,
    /// It only pads the vocabulary to the embedding's size.
    Unused,
}

#[derive(Debug)]
pub(crate) struct Vocabulary {
    settings: Settings,
    lists: BTreeMap<String, List>,
    pre_tokenizer: PreTokenizer,
}

impl Vocabulary {
    pub(super) fn new(Header { settings, lists, .. }: Header, usual_pre_tokenizer: &str) -> Result<Self> {
        Ok(Self { pre_tokenizer: PreTokenizer::read(&settings, usual_pre_tokenizer)?, settings, lists })
    }

    pub fn size(&self) -> usize {
        self.lists.get(TOKENS).map_or(0, |tokens| tokens.length)
    }

    /// Whether each token has one of an embedding's `rows`. The placeholder of an image needs none.
    pub(super) fn fits(&self, rows: usize) -> bool {
        let beyond = self.lists.get(TOKENS).and_then(List::strings).into_iter().flatten().skip(rows);
        self.size() <= rows || beyond.eq([IMAGE_PLACEHOLDER.as_bytes()])
    }

    /// The named special tokens and the chat templates, under the keys of `tokenizer_config.json`.
    pub fn config(&self) -> Result<Settings> {
        let (tokens, mut fields) = (self.tokens()?, Map::new());
        for (key, name) in
            [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")]
        {
            // A converter may name an ordinary token where the model has none. That must not make it special.
            let token =
                self.named(name)?.map(|id| tokens[id]).filter(|&(_, kind)| name == "eos" || kind != Kind::Normal);
            fields.extend(token.map(|(spelling, _)| (key.to_owned(), spelling.into())));
        }
        let mut templates = Vec::new();
        for (name, key) in [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")] {
            templates
                .extend(self.settings.get::<&str>(key)?.map(|template| json!({"name": name, "template": template})));
        }
        fields.extend((!templates.is_empty()).then(|| ("chat_template".to_owned(), templates.into())));
        Ok(Settings::new(self.settings.path(), fields))
    }

    /// The sampling defaults and the suppressed tokens, under the keys of `generation_config.json`.
    pub fn generation_config(&self) -> Result<Settings> {
        const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
        let renamed = |&(key, in_file): &(&str, &str)| Some((key.to_owned(), self.settings.value(in_file)?.clone()));
        let mut fields: Map<_, _> = GGUF_KEYS.iter().filter_map(renamed).collect();
        if self.settings.mentions(SUPPRESSED) {
            let ids = self.lists.get(SUPPRESSED).filter(|list| list.length <= self.size()).and_then(List::numbers);
            let ids = ids.ok_or_else(|| self.settings.damaged(format!("{SUPPRESSED} is not a list of token ids")))?;
            fields.insert("suppress_tokens".to_owned(), ids.map(|id| id as i64).collect());
        }
        Ok(Settings::new(self.settings.path(), fields))
    }

    /// The tokens that llama.cpp takes for the end of generation.
    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        let tokens = self.tokens()?;
        let mut named = vec![self.named("eos")?, self.named("eot")?, self.named("eom")?];
        // Ollama's copy of the list in `generation_config.json`.
        let listed = self.lists.get("tokenizer.ggml.eos_token_ids").and_then(List::numbers);
        named.extend(listed.into_iter().flatten().take(MAX_STOP_TOKENS).map(|id| usize::try_from(id as i64).ok()));
        let mut spellings = end_of_turn(|wanted| tokens.iter().any(|&(spelling, _)| spelling == wanted));
        for (name, known_spellings) in END_OF_INFILL {
            match self.named(name)? {
                None => spellings.extend(known_spellings),
                id => named.push(id),
            }
        }
        let stops = |&(id, &(spelling, kind)): &(usize, &(&str, Kind))| {
            // A vocabulary may have `</s>` as an ordinary piece of HTML, but never a token in `<|` and `|>`.
            let is_marker = kind != Kind::Normal || spelling.starts_with("<|");
            // A converter may name harmony's `<|end|>` as the end of a turn.
            let is_named = named.contains(&Some(id)) && spelling != "<|end|>";
            is_named || (is_marker && spellings.contains(&spelling))
        };
        Ok(tokens.iter().enumerate().filter(stops).map(|(id, _)| id as u32).collect())
    }

    pub fn tokenizer(&self, config: &Settings) -> Result<Tokenizer> {
        let (tokens, mut ids, mut added) = (self.tokens()?, HashMap::new(), Vec::new());
        let is_added = |kind| matches!(kind, Kind::Control | Kind::Added);
        if tokens.iter().filter(|token| is_added(token.1)).map(|token| token.0.len()).sum::<usize>() > MAX_ADDED_BYTES {
            return Err(self.settings.damaged(format!("its added tokens have over {} KiB", MAX_ADDED_BYTES >> 10)));
        }
        for (id, &(spelling, kind)) in tokens.iter().enumerate().filter(|(_, token)| token.1 != Kind::Unused) {
            if ids.insert(spelling, id).is_some() {
                return Err(self.settings.damaged(format!("{TOKENS} holds {spelling:.80?} twice")));
            }
            if is_added(kind) {
                let (lstrip, rstrip) = self.pre_tokenizer.strips(spelling);
                added.push(json!({
                    "id": id, "content": spelling, "special": kind == Kind::Control,
                    "single_word": false, "lstrip": lstrip, "rstrip": rstrip, "normalized": false,
                }));
            }
        }
        let is_pieces = self.pre_tokenizer.split == Split::SentencePiece;
        let has_scores = self.pre_tokenizer.merges_by_score;
        let merges = if has_scores { self.merges_by_score(&tokens, &ids)? } else { self.listed_merges(&ids)? };
        let unknown = self.named("unknown")?.filter(|_| is_pieces).map(|id| tokens[id].0);
        let (pre_tokenizer, decoder) = self.pre_tokenizer.stages();
        let definition = json!({
            "added_tokens": added,
            "normalizer": self.pre_tokenizer.normalizes_nfc.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": pre_tokenizer,
            "post_processor": self.post_processor(&tokens)?,
            "decoder": decoder,
            "model": {
                "type": "BPE", "vocab": ids, "merges": merges,
                "unk_token": unknown,
                "fuse_unk": is_pieces, "byte_fallback": is_pieces,
                "ignore_merges": self.pre_tokenizer.ignores_merges,
            },
        })
        .to_string();
        Tokenizer::parse(&definition, self.settings.path(), config)
    }

    /// The stage that puts BOS and EOS around a raw prompt, if the file asks for either.
    fn post_processor(&self, tokens: &[(&str, Kind)]) -> Result<Option<Value>> {
        let adds_eos = self.settings.get("tokenizer.ggml.add_eos_token")? == Some(true);
        let (mut template, mut special_tokens) = (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], Map::new());
        for (name, is_added) in [("bos", self.pre_tokenizer.adds_bos), ("eos", adds_eos)] {
            if let Some(id) = self.named(name)?.filter(|_| is_added) {
                let place = if name == "bos" { 0 } else { template.len() };
                template.insert(place, json!({"SpecialToken": {"id": name, "type_id": 0}}));
                special_tokens.insert(name.to_owned(), json!({"id": name, "ids": [id], "tokens": [tokens[id].0]}));
            }
        }
        // Pairs of texts are never encoded, but the format requires a template for them.
        Ok((!special_tokens.is_empty()).then(|| {
            json!({"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special_tokens})
        }))
    }

    fn tokens(&self) -> Result<Vec<(&str, Kind)>> {
        let spellings = self.strings(TOKENS, MAX_TOKENS)?;
        let kinds = self.for_each_token("tokenizer.ggml.token_type")?;
        let end_of_turn = end_of_turn(|wanted| spellings.contains(&wanted));
        let is_gemma3 = self.pre_tokenizer.is_gemma3;
        let scores = if is_gemma3 { self.for_each_token("tokenizer.ggml.scores")? } else { Vec::new() };
        let kind = |id: usize, spelling: &str| match kinds[id] as i32 {
            _ if spelling.is_empty() => Kind::Unused,
            _ if is_gemma3 && GEMMA3_MARKERS.contains(&spelling) => Kind::Control,
            // Ollama makes Gemma 3's added tokens ordinary. They are tags, line breaks and tabs, and have no score.
            1 if is_gemma3 && scores[id] == 0.0 && spelling.starts_with(['<', '[', '\n', '\t']) => Kind::Added,
            4 if is_padding(spelling) => Kind::Unused,
            2 | 3 => Kind::Control,
            // Some converters leave these ordinary, and users' text could then end a turn.
            4 if end_of_turn.contains(&spelling) => Kind::Control,
            // These are special in Gemma 4's checkpoint. The converter changes that so that llama.cpp prints them.
            4 if self.pre_tokenizer.is_gemma4 && (spelling.starts_with("<|") || spelling.ends_with("|>")) => {
                Kind::Control
            }
            4 => Kind::Added,
            5 => Kind::Unused,
            6 => Kind::Byte,
            _ => Kind::Normal,
        };
        Ok(spellings.into_iter().enumerate().map(|(id, spelling)| (spelling, kind(id, spelling))).collect())
    }

    /// Each is two tokens and a space between them.
    fn listed_merges(&self, ids: &HashMap<&str, usize>) -> Result<Vec<(&str, &str)>> {
        let is_sound = |&(left, right): &(&str, &str)| {
            [left, right, &[left, right].concat()].iter().all(|part| ids.contains_key(part))
        };
        let merges = self.strings("tokenizer.ggml.merges", MAX_MERGES)?.into_iter().map(|merge| {
            let unsound =
                || self.settings.damaged(format!("the merge {merge:.80?} does not join two tokens into a third"));
            merge.split_once(' ').filter(is_sound).ok_or_else(unsound)
        });
        merges.collect()
    }

    /// SentencePiece joins the two neighbours that make the piece of the highest score.
    fn merges_by_score<'a>(
        &self,
        tokens: &[(&'a str, Kind)],
        ids: &HashMap<&str, usize>,
    ) -> Result<Vec<(&'a str, &'a str)>> {
        let scores = self.for_each_token("tokenizer.ggml.scores")?;
        let mut merges = Vec::new();
        for (id, &(piece, _)) in tokens.iter().enumerate().filter(|(_, token)| token.1 == Kind::Normal) {
            if piece.len() > MAX_PIECE_BYTES || merges.len() > MAX_MERGES {
                let limits = format!("{MAX_PIECE_BYTES} bytes each, and {MAX_MERGES} ways to join two");
                return Err(self.settings.damaged(format!("its pieces exceed the limits of {limits}")));
            }
            for (left, right) in piece.char_indices().skip(1).map(|(cut, _)| piece.split_at(cut)) {
                merges.extend(ids.get(left).zip(ids.get(right)).map(|parts| ((id, parts), (left, right))));
            }
        }
        merges.sort_by(|(a, _), (b, _)| scores[b.0].total_cmp(&scores[a.0]).then(a.cmp(b)));
        Ok(merges.into_iter().map(|(_, merge)| merge).collect())
    }

    /// The token that the file names as `bos`, `eos` and so on.
    fn named(&self, name: &str) -> Result<Option<usize>> {
        let key = format!("tokenizer.ggml.{name}_token_id");
        match self.settings.get::<i64>(&key)? {
            // Old files write −1 for none.
            None | Some(-1 | 0xFFFF_FFFF) => Ok(None),
            Some(id) if (0..self.size() as i64).contains(&id) => Ok(Some(id as usize)),
            Some(id) => Err(self.settings.damaged(format!("{key} is {id}, which is outside the vocabulary"))),
        }
    }

    fn strings(&self, key: &str, most: usize) -> Result<Vec<&str>> {
        let strings = self.lists.get(key).filter(|list| list.length <= most).and_then(List::strings);
        let text = |bytes| str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_TOKEN_BYTES);
        strings.and_then(|strings| strings.map(text).collect()).ok_or_else(|| {
            self.settings
                .damaged(format!("{key} is not a list of up to {most} UTF-8 strings of up to {MAX_TOKEN_BYTES} bytes"))
        })
    }

    fn for_each_token(&self, key: &str) -> Result<Vec<f64>> {
        let numbers = self.lists.get(key).filter(|list| list.length == self.size()).and_then(List::numbers);
        numbers
            .map(Vec::from_iter)
            .ok_or_else(|| self.settings.damaged(format!("{key} is not a number for each token")))
    }
}

/// Whether it is like `[PAD7]`, with which Ollama fills a vocabulary up as if they were added tokens.
fn is_padding(spelling: &str) -> bool {
    spelling.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']')).is_some_and(|id| id.parse::<u32>().is_ok())
}
