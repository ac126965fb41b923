//! A file's tokenizer and chat template, restated as `tokenizer.json` and `tokenizer_config.json` would hold them.
//!
//! GGUF stores the tokens and their merges, and only a name for how text is cut into words.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use super::header::{Header, List};
use crate::json::Settings;
use crate::{Result, Tokenizer};

const TOKENS: &str = "tokenizer.ggml.tokens";
/// Several times those of any published tokenizer. They bound the memory that building one takes.
const MAX_TOKENS: usize = 1 << 20;
const MAX_MERGES: usize = 1 << 21;
const MAX_PIECE_BYTES: usize = 128;
const MAX_TOKEN_BYTES: usize = 4096;
/// Of all tokens that are matched whole. The automaton that finds them takes hundreds of times as much.
const MAX_ADDED_BYTES: usize = 1 << 19;

const SUPPORTED: &str = "a model with the tokenizer of Llama, Mistral, Qwen or SmolLM, or its safetensors checkpoint";
/// A file names one stop token, and llama.cpp knows the others by their spellings.
const STOPS: [&str; 6] = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|endoftext|>", "<|im_end|>", "</s>"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Family {
    SentencePiece,
    Llama3,
    Qwen2,
    SmolLm,
    Tekken,
}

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
    family: Family,
}

impl Vocabulary {
    pub(super) fn new(Header { settings, lists, .. }: Header) -> Result<Self> {
        let family = match settings.require("tokenizer.ggml.model")? {
            "llama" => Family::SentencePiece,
            "gpt2" => match settings.get("tokenizer.ggml.pre")?.unwrap_or("default") {
                "default" => return Err(settings.unsupported("a BPE tokenizer without a name", "a newer conversion")),
                "llama-bpe" | "llama3" | "llama-v3" => Family::Llama3,
                "qwen2" | "deepseek-r1-qwen" => Family::Qwen2,
                "smollm" => Family::SmolLm,
                "tekken" => Family::Tekken,
                _ => return Err(settings.unsupported("tokenizer.ggml.pre", SUPPORTED)),
            },
            _ => return Err(settings.unsupported("tokenizer.ggml.model", SUPPORTED)),
        };
        Ok(Self { settings, lists, family })
    }

    pub fn size(&self) -> usize {
        self.lists.get(TOKENS).map_or(0, |tokens| tokens.length)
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

    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        let tokens = self.tokens()?;
        let named = [self.named("eos")?, self.named("eot")?, self.named("eom")?];
        let stops = |(id, (spelling, kind)): &(usize, (&str, Kind))| {
            named.contains(&Some(*id)) || (*kind == Kind::Control && STOPS.contains(spelling))
        };
        Ok(tokens.into_iter().enumerate().filter(stops).map(|(id, _)| id as u32).collect())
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
                added.push(json!({
                    "id": id, "content": spelling, "special": kind == Kind::Control,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            }
        }
        let is_pieces = self.family == Family::SentencePiece;
        let merges = if is_pieces { self.merges_by_score(&tokens, &ids)? } else { self.listed_merges(&ids)? };
        let spelled = |name| -> Result<_> { Ok(self.named(name)?.map(|id| (id, tokens[id].0))) };
        let adds_bos = self.settings.get("tokenizer.ggml.add_bos_token")?;
        let adds_bos = adds_bos.unwrap_or(!matches!(self.family, Family::Qwen2 | Family::SmolLm));
        let opening = spelled("bos")?.filter(|_| adds_bos).map(|(id, spelling)| {
            let text = |id| json!({"Sequence": {"id": id, "type_id": 0}});
            let bos = json!({"SpecialToken": {"id": "bos", "type_id": 0}});
            json!({
                "type": "TemplateProcessing", "single": [bos, text("A")], "pair": [bos, text("A"), text("B")],
                "special_tokens": {"bos": {"id": "bos", "ids": [id], "tokens": [spelling]}},
            })
        });
        let (pre_tokenizer, decoder) =
            self.family.stages(self.settings.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true));
        let definition = json!({
            "added_tokens": added,
            "normalizer": (self.family == Family::Qwen2).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": pre_tokenizer,
            "post_processor": opening,
            "decoder": decoder,
            "model": {
                "type": "BPE", "vocab": ids, "merges": merges,
                "unk_token": spelled("unknown")?.filter(|_| is_pieces).map(|(_, spelling)| spelling),
                "fuse_unk": is_pieces, "byte_fallback": is_pieces,
                "ignore_merges": matches!(self.family, Family::Llama3 | Family::Tekken),
            },
        })
        .to_string();
        Tokenizer::parse(&definition, self.settings.path(), config)
    }

    fn tokens(&self) -> Result<Vec<(&str, Kind)>> {
        let spellings = self.strings(TOKENS, MAX_TOKENS)?;
        let kinds = self.for_each_token("tokenizer.ggml.token_type")?;
        let kind = |spelling: &str, kind: f64| match kind as i32 {
            _ if spelling.is_empty() => Kind::Unused,
            2 | 3 => Kind::Control,
            // Some converters leave these ordinary, and users' text could then end a turn.
            4 if STOPS.contains(&spelling) => Kind::Control,
            4 => Kind::Added,
            5 => Kind::Unused,
            6 => Kind::Byte,
            _ => Kind::Normal,
        };
        Ok(spellings.into_iter().zip(kinds).map(|(spelling, number)| (spelling, kind(spelling, number))).collect())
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

impl Family {
    /// The pre-tokenizer and the decoder, as the family's own `tokenizer.json` has them.
    fn stages(self, space_prefix: bool) -> (Value, Value) {
        const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let split = |words: &str, number: &str, after_signs: &str| {
            let pattern = format!(r"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        };
        let first = match self {
            Self::Llama3 => split(WORDS, r"\p{N}{1,3}", r"\r\n"),
            Self::Qwen2 => split(WORDS, r"\p{N}", r"\r\n"),
            Self::Tekken => {
                let lead = r"[^\r\n\p{L}\p{N}]?";
                split(&format!("{lead}{UPPER}*{LOWER}+|{lead}{UPPER}+{LOWER}*"), r"\p{N}", r"\r\n/")
            }
            Self::SmolLm => json!({"type": "Digits", "individual_digits": true}),
            Self::SentencePiece => {
                // A space is added only where there is none, which suits the templates of both Llama 2 and Mistral.
                let scheme = if space_prefix { "always" } else { "never" };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                return (spaces.clone(), json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]}));
            }
        };
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": self == Self::SmolLm});
        (json!({"type": "Sequence", "pretokenizers": [first, bytes]}), bytes)
    }
}
