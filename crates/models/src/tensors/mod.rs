//! The tensors that a spec calls for, and where a checkpoint's files hold them.

mod list;
mod model;
mod resolve;

pub(crate) use list::{Linear, TensorList, TensorSpec};
pub(crate) use model::{
    AttentionTensors, EMBEDDING, ExpertTensors, HEAD, LayerTensors, MlpTensors, ModelTensors, PerLayerTensors,
};
pub(crate) use resolve::{Alias, Naming};
