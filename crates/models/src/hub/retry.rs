//! How requests to the Hub fail, and when they are tried again.

use std::error::Error;
use std::thread;
use std::time::Duration;

use reqwest::StatusCode;

const FIRST_DELAY: Duration = Duration::from_millis(500);
/// A longer `Retry-After` is reported instead of waited for.
const MAX_DELAY: Duration = Duration::from_secs(30);
const BRIEF_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum Failure {
    UnknownModel,
    Gated,
    /// Another attempt may succeed.
    Transient {
        cause: String,
        retry_after: Option<Duration>,
    },
    Permanent(String),
}

/// How hard a request is tried.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Patience {
    /// The model cannot start without the answer.
    Full,
    /// The model can start from the cache, so a Hub that is down must not delay it for long.
    Brief,
}

impl Failure {
    pub fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), retry_after: None }
    }

    /// The innermost cause says what happened, such as "Connection refused". The outer ones hold signed URLs.
    pub fn network(error: &(dyn Error + 'static)) -> Self {
        let mut cause = error;
        while let Some(inner) = cause.source() {
            cause = inner;
        }
        Self::transient(cause.to_string().replace('\n', " "))
    }

    /// For an error status, given with the `X-Error-Code` and `Retry-After` headers.
    pub fn status(status: StatusCode, error_code: Option<&str>, retry_after: Option<Duration>) -> Self {
        let cause = format!("the server answered {status}");
        match (status.as_u16(), error_code) {
            (_, Some("GatedRepo")) => Self::Gated,
            (_, Some("RevisionNotFound")) => Self::revision_gone(),
            // The Hub answers alike for a private model and for one that does not exist.
            (401 | 403 | 404, _) => Self::UnknownModel,
            (408 | 429 | 500.., _) => Self::Transient { cause, retry_after },
            _ => Self::Permanent(cause),
        }
    }

    pub fn revision_gone() -> Self {
        Self::Permanent(
            "the Hub no longer serves the cached revision, so delete the model's folder in the cache".into(),
        )
    }
}

impl Patience {
    fn retries(self) -> u32 {
        match self {
            Self::Full => 3,
            Self::Brief => 0,
        }
    }

    pub fn limit(self, timeout: Duration) -> Duration {
        match self {
            Self::Full => timeout,
            Self::Brief => timeout.min(BRIEF_TIMEOUT),
        }
    }

    /// Repeats `attempt` after transient failures, with exponential backoff.
    pub fn retry<T>(self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        for retry in 0..self.retries() {
            let (cause, delay) = match attempt() {
                Err(Failure::Transient { cause, retry_after }) => {
                    (cause, retry_after.unwrap_or(FIRST_DELAY * 2u32.pow(retry)))
                }
                settled => return settled,
            };
            if delay > MAX_DELAY {
                return Err(Failure::Permanent(format!("{cause} and asks to wait {} seconds", delay.as_secs())));
            }
            tracing::info!("retrying a request to Hugging Face: {cause}");
            thread::sleep(delay);
        }
        attempt()
    }
}
