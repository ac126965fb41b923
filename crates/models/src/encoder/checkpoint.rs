//! A decision encoder's files, found and checked against each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use rekindle_kernels::Format;
use serde_json::Value;

use super::config::HeadConfig;
use super::tensor_names::{self, Route};
use super::{EncoderConfig, EncoderFamily, LayaSettings, QuestionType};
use crate::hub::stays_inside;
use crate::json::Settings;
use crate::source::Source;
use crate::tokenizer::named_token;
use crate::weights::Weights;
use crate::{DownloadProgress, Error, Result, Tokenizer};

const LAYA_SETTINGS: &str = "rl_agent_config.json";
const DECISION_SETTINGS: &str = "native/decision_config.json";
/// Decision-1.0 takes no longer rows, whatever its encoder could.
const DECISION_ROW_LENGTH: usize = 1024;

/// A decision encoder on this machine, whose weights are known to fit its config. None of them is in memory yet.
#[derive(Debug)]
pub struct EncoderCheckpoint {
    pub name: String,
    pub family: EncoderFamily,
    pub config: EncoderConfig,
    pub tokenizer: Tokenizer,
    pub row_tokens: RowTokens,
    pub stored_format: Format,
    /// The weights that answers depend on.
    pub parameters: usize,
    pub(super) weights: Weights,
}

/// The special tokens that give a row its structure.
#[derive(Debug, Clone, Copy)]
pub struct RowTokens {
    pub start: u32,
    pub separator: u32,
    pub marker: u32,
}

/// What a family's own settings say, and where its other files are.
struct Manifest {
    family: EncoderFamily,
    head: HeadConfig,
    encoder_config: String,
    tokenizer: String,
    tokenizer_config: String,
    token_map: String,
    weights: Vec<String>,
}

impl EncoderCheckpoint {
    /// Opens a folder or a Hugging Face name, as [`Checkpoint::open`](crate::Checkpoint::open) does. `None` if it holds
    /// no decision encoder, or cannot be looked into.
    pub fn open(model: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Option<Self>> {
        let Ok(source) = Source::find(model, progress) else { return Ok(None) };
        let found = |file| source.optional(file).ok().flatten();
        let root = source.local("config.json").and_then(|path| Settings::read(&path).ok()).unwrap_or_default();
        let manifest = if root.mentions("decision_format") {
            Manifest::of_decision(&source, &root)?
        } else if let Some(path) = found(LAYA_SETTINGS) {
            Manifest::of_laya(&Settings::read(&path)?)?
        } else if found(DECISION_SETTINGS).is_some() {
            Manifest::of_decision(&source, &root)?
        } else {
            return Ok(None);
        };
        Self::read(model, &source, manifest).map(Some)
    }

    fn read(model: &str, source: &Source, manifest: Manifest) -> Result<Self> {
        let settings = |file| Settings::read(&source.required(file)?);
        let mismatched = |problem| Error::Mismatched { model: model.to_owned(), problem };
        let config = EncoderConfig::read(&settings(&manifest.encoder_config)?, manifest.head)?;

        let tokenizer_config = settings(&manifest.tokenizer_config)?;
        let tokenizer = Tokenizer::read(&source.required(&manifest.tokenizer)?, &tokenizer_config)?;
        tokenizer.check_fits(model, config.vocab_size)?;
        let token = |keys: &[&str]| {
            let find =
                |settings: &Settings| keys.iter().find_map(|key| tokenizer.token_id(named_token(settings, key)?));
            let found = find(&tokenizer_config).or_else(|| find(&settings(&manifest.token_map).ok()?));
            found.ok_or_else(|| mismatched(format!("the tokenizer has no {}", keys[0])))
        };
        let row_tokens = RowTokens {
            start: token(&["cls_token", "bos_token"])?,
            separator: token(&["sep_token", "eos_token"])?,
            marker: token(&["mask_token"])?,
        };

        let paths = manifest.weights.iter().map(|file| source.required(file)).collect::<Result<_>>()?;
        let weights = Weights::open(model, paths)?;
        let routes = QuestionType::ALL.map(|kind| Route::new(&manifest.family, kind));
        let tensors: BTreeMap<_, _> = routes.iter().flat_map(|route| route.tensors(&config)).collect();
        let parameters = tensors.values().map(|shape| shape.iter().product::<usize>()).sum();
        weights.check(tensors.into_iter().collect(), tensor_names::is_unused)?;
        Ok(Self {
            name: model.to_owned(),
            stored_format: weights.format(&format!("{}.0.mlp.Wo.weight", routes[0].layers))?,
            family: manifest.family,
            config,
            tokenizer,
            row_tokens,
            parameters,
            weights,
        })
    }
}

impl Manifest {
    /// `root` maps roles to files. Early revisions have no map, and the files in the usual places.
    fn of_decision(source: &Source, root: &Settings) -> Result<Self> {
        const INSTEAD: &str = "Decision-1.0 Kai, Lex or Route";
        for (key, known) in [("runtime_family", Value::from("vela-encoder")), ("format_version", 1.into())] {
            if root.value(key).is_some_and(|value| *value != known) {
                return Err(root.unsupported(key, INSTEAD));
            }
        }
        let file = |key: &str, pointer: &str, usual: &str| {
            let name = root.value(key).and_then(|entry| entry.pointer(pointer)?.as_str()).unwrap_or(usual);
            if stays_inside(name) {
                return Ok(name.to_owned());
            }
            Err(root.damaged(format!("{name:?} is not a file in the model's own folder")))
        };
        let settings = Settings::read(&source.required(&file("model_config", "", DECISION_SETTINGS)?)?)?;
        let type_order = Value::from_iter(QuestionType::ALL.map(QuestionType::name));
        for (key, known) in [("arm", Value::from("all22")), ("training_arm", "S22".into()), ("type_order", type_order)]
        {
            if settings.value(key) != Some(&known) {
                return Err(settings.unsupported(key, INSTEAD));
            }
        }
        let head = settings.section("head")?.ok_or_else(|| settings.damaged("head is missing".into()))?;
        let mut weights = vec![file("backbone", "/weights/0", "native/encoder/model.safetensors")?];
        for role in ["choice_encoder", "score_encoder", "decision_heads"] {
            weights.push(file("decision_weights", &format!("/{role}"), &format!("native/{role}.safetensors"))?);
        }
        Ok(Self {
            family: EncoderFamily::Decision,
            head: HeadConfig {
                layers: head.size("head_layers", None, 64)?,
                heads: Some(head.require("head_heads")?),
                row_length: DECISION_ROW_LENGTH,
            },
            encoder_config: file("backbone", "/config", "native/encoder/config.json")?,
            tokenizer: file("tokenizer", "/json", "native/tokenizer/tokenizer.json")?,
            tokenizer_config: file("tokenizer", "/config", "native/tokenizer/tokenizer_config.json")?,
            token_map: file("tokenizer", "/special_tokens_map", "native/tokenizer/special_tokens_map.json")?,
            weights,
        })
    }

    fn of_laya(settings: &Settings) -> Result<Self> {
        if !matches!(settings.get("option_layout")?, None | Some("sequential")) {
            return Err(settings.unsupported("option_layout", "a checkpoint trained on the sequential layout"));
        }
        // Laya's own runtime keeps temperatures within these bounds.
        let bounded = |temperature: f64| temperature.clamp(0.5, 5.0);
        let by_index: [f64; 3] = settings.get("temperature")?.unwrap_or([1.0; 3]);
        let by_bucket: BTreeMap<String, f64> = settings.get("temperature_by_options")?.unwrap_or_default();
        Ok(Self {
            family: EncoderFamily::Laya(LayaSettings {
                question_length: settings.size("head_max_len", Some(192), 1 << 15)?,
                temperatures: QuestionType::ALL.map(|kind| bounded(by_index[tensor_names::laya_index(kind)])),
                bucket_temperatures: by_bucket.into_iter().map(|(key, value)| (key, bounded(value))).collect(),
            }),
            head: HeadConfig {
                layers: settings.size("head_layers", None, 64)?,
                heads: None,
                row_length: settings.size("max_len", Some(512), 1 << 15)?,
            },
            encoder_config: "encoder/config.json".into(),
            tokenizer: "tokenizer/tokenizer.json".into(),
            tokenizer_config: "tokenizer/tokenizer_config.json".into(),
            token_map: "tokenizer/special_tokens_map.json".into(),
            weights: vec!["model.safetensors".into()],
        })
    }
}
