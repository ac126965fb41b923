//! Where a chat template is kept: in files of its own, or in a tokenizer's config.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use crate::json::{Settings, read_text};
use crate::source::{Source, hub_owner};
use crate::{DownloadProgress, Error, Result};

const KEY: &str = "chat_template";
/// Far above any published template. It keeps a file of weights, named by mistake, from being read whole.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Default)]
pub(crate) struct TemplateSource {
    file: Option<PathBuf>,
    tool_use_file: Option<PathBuf>,
    /// Holds what the files do not.
    config: Settings,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl TemplateSource {
    pub fn in_config(tokenizer_config: Settings) -> Self {
        Self { config: tokenizer_config, ..Self::default() }
    }

    /// Fetches a checkpoint's template files.
    pub fn of_checkpoint(source: &Source, tokenizer_config: Settings, may_be_multimodal: bool) -> Result<Self> {
        // transformers saves a model's templates either all in the tokenizer's config or all in files.
        let is_in_config = tokenizer_config.value(KEY).is_some();
        let file = source.optional_if(!is_in_config, "chat_template.jinja")?;
        let tool_use_file = source.optional_if(file.is_some(), "additional_chat_templates/tool_use.jinja")?;
        let config = if file.is_none() && !is_in_config {
            // An older multimodal checkpoint, such as Mistral Small 3.1, may have its template only in this file.
            Settings::read_optional(source.optional_if(may_be_multimodal, "chat_template.json")?)?
        } else {
            tokenizer_config
        };
        Ok(Self { file, tool_use_file, config })
    }

    /// A Jinja file, or the template of a checkpoint with this folder or Hugging Face name. No weights are fetched.
    pub fn open(name: &str, progress: Option<Arc<dyn DownloadProgress>>) -> Result<Self> {
        let path = Path::new(name);
        let is_on_hub = hub_owner(name).is_some() && !path.exists() && !name.ends_with(".jinja");
        if !is_on_hub && !path.is_dir() {
            if path.metadata().map_err(|cause| Error::read(path, cause))?.len() > MAX_FILE_BYTES {
                return Err(Error::Template(format!("{name} is too large to be a Jinja template")));
            }
            return Ok(Self { file: Some(path.to_owned()), ..Self::default() });
        }
        let source = Source::find(name, progress)?;
        let tokenizer_config = Settings::read_optional(source.optional("tokenizer_config.json")?)?;
        let found = Self::of_checkpoint(&source, tokenizer_config, true)?;
        if found.read()?.is_some() { Ok(found) } else { Err(Error::Template(format!("{name} has none"))) }
    }

    /// The default template and the one for conversations with tools, which may be the same.
    pub fn read(&self) -> Result<Option<[String; 2]>> {
        let configured = match &self.file {
            Some(path) => Some(Templates::One(read_text(path)?)),
            None => self.config.get(KEY)?,
        };
        let (default, configured_tool_use) = match configured {
            None if self.tool_use_file.is_none() => return Ok(None),
            None => (None, None),
            Some(Templates::One(source)) => (Some(source), None),
            Some(Templates::Named(all)) => {
                let named = |name| all.iter().find(|one| one.name == name).map(|one| one.template.clone());
                (named("default"), named("tool_use"))
            }
        };
        let default = default.ok_or_else(|| Error::Template("none is named \"default\"".into()))?;
        let tool_use = self.tool_use_file.as_deref().map(read_text).transpose()?.or(configured_tool_use);
        Ok(Some([default.clone(), tool_use.unwrap_or(default)]))
    }
}
