//! The tensors that a spec calls for, and where a checkpoint's files hold them.

mod list;
mod model;
mod mtp;
mod recurrent;
mod resolve;

pub(crate) use list::{Linear, TensorList, TensorSpec};
pub(crate) use model::{
    AttentionTensors, EMBEDDING, ExpertTensors, FfnTensors, HEAD, LayerTensors, MixerTensors, MlpTensors, ModelTensors,
    PerLayerTensors,
};
pub(crate) use mtp::MtpTensors;
pub(crate) use recurrent::RecurrentTensors;
pub(crate) use resolve::{Alias, Naming};
