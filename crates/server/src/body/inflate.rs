//! Bodies that are sent with `Content-Encoding: zstd`.

use axum::http::{HeaderMap, StatusCode, header};
use zstd::stream::raw::{DParameter, Decoder, Operation};

use crate::error::{ApiError, Result};

/// The largest window that HTTP allows (RFC 9659). It is all the memory that a decoder takes.
const WINDOW_LOG: u32 = 23;
const PIECE_BYTES: usize = 64 << 10;

pub struct Inflater {
    decoder: Decoder<'static>,
    inside_frame: bool,
}

impl Inflater {
    /// `None` for a body that is not compressed.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>> {
        match headers.get(header::CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase()).as_deref() {
            None | Some(b"identity") => Ok(None),
            Some(b"zstd") => {
                let mut decoder = Decoder::new().map_err(damaged)?;
                decoder.set_parameter(DParameter::WindowLogMax(WINDOW_LOG)).map_err(damaged)?;
                Ok(Some(Self { decoder, inside_frame: false }))
            }
            Some(_) => {
                let message = "the request body's Content-Encoding is not supported; send it plain, or as zstd";
                Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", message))
            }
        }
    }

    /// Hands `take` what `chunk` holds, a piece at a time, so that it can refuse a body before all is inflated.
    pub fn feed(&mut self, mut chunk: &[u8], mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (mut piece, mut holds_more) = (vec![0; PIECE_BYTES], false);
        while holds_more || !chunk.is_empty() {
            let status = self.decoder.run_on_buffers(chunk, &mut piece).map_err(damaged)?;
            take(&piece[..status.bytes_written])?;
            chunk = &chunk[status.bytes_read..];
            self.inside_frame = status.remaining > 0;
            holds_more = self.inside_frame && status.bytes_written == piece.len();
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if self.inside_frame { Err(damaged("it breaks off")) } else { Ok(()) }
    }
}

fn damaged(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_encoding", format!("the request body is not valid zstd: {cause}"))
}
