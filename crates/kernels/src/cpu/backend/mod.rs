//! The traits of [`Backend`](crate::Backend), each in a file of its own.

mod attention;
mod device;
mod experts;
mod kv_storage;
mod linear;
mod recurrent;
mod rows;
mod sampling;
