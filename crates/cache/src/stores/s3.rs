//! Entries as objects in an S3 bucket, which keeps them until its lifecycle rules say otherwise.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, io};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListResult, PaginatedListStore};
use object_store::path::Path;
use object_store::{Error, GetResult, ObjectStore, ObjectStoreExt, RetryConfig};
use url::Url;

use super::{NameFilter, is_name, s3_settings};

const PARALLEL_LISTINGS: usize = 16;

pub(super) struct S3 {
    bucket: AmazonS3,
    folder: Path,
    /// Whether a read has been denied, which may only have meant that the key was missing.
    was_denied: AtomicBool,
    /// Whether an object has been read, which proves the permission to read.
    has_read: AtomicBool,
}

impl S3 {
    /// The endpoint, region and credentials come from the `AWS_*` variables.
    pub fn new(url: &Url) -> io::Result<Self> {
        let variables =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let retry = RetryConfig { max_retries: 1, ..RetryConfig::default() };
        let builder = s3_settings::read(variables)?.with_bucket_name(url.host_str().unwrap_or_default());
        Ok(Self {
            bucket: builder.with_retry(retry).build()?,
            folder: Path::from_url_path(url.path()).map_err(io::Error::other)?.join("rekindle"),
            was_denied: AtomicBool::new(false),
            has_read: AtomicBool::new(false),
        })
    }

    pub async fn get(&self, name: &str, into: &mut [u8]) -> io::Result<Option<usize>> {
        let object = match self.open(name).await {
            Ok(object) => object,
            Err(Error::NotFound { .. }) => return Ok(None),
            // Without `s3:ListBucket`, S3 does not tell that a key is missing, and denies the read instead.
            Err(error) if is_access_denied(&error) => {
                self.was_denied.store(true, Relaxed);
                return Ok(None);
            }
            Err(error) => return Err(explain(error, "s3:GetObject")),
        };
        if object.meta.size != into.len() as u64 {
            return Ok(Some(object.meta.size as usize));
        }
        let (mut chunks, mut length) = (object.into_stream(), 0);
        while let Some(chunk) = chunks.try_next().await? {
            length += chunk.len();
            let Some(place) = into.get_mut(length - chunk.len()..length) else { break };
            place.copy_from_slice(&chunk);
        }
        Ok(Some(length))
    }

    pub async fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let path = self.folder.clone().join(name);
        self.bucket.put(&path, bytes.to_vec().into()).await.map_err(|error| explain(error, "s3:PutObject"))?;
        // Denied reads count as misses, so credentials that may only write would fill the bucket unnoticed. This key
        // exists, and reading it tells the two cases apart.
        if self.was_denied.load(Relaxed) && !self.has_read.load(Relaxed) {
            self.open(name).await.map_err(|error| explain(error, "s3:GetObject"))?;
        }
        Ok(())
    }

    /// Lists only the keys that start with the `prefixes`, so erasing one context costs the same in any size of bucket.
    pub async fn remove_matching(&self, prefixes: &BTreeSet<&str>, filter: NameFilter<'_>) -> io::Result<usize> {
        let removals = stream::iter(prefixes).map(|prefix| self.remove_under(prefix, filter));
        removals.buffer_unordered(PARALLEL_LISTINGS).try_fold(0, |sum, removed| async move { Ok(sum + removed) }).await
    }

    async fn remove_under(&self, prefix: &str, filter: NameFilter<'_>) -> io::Result<usize> {
        let is_ours = |path: &Path| {
            path.filename().is_some_and(|name| is_name(name) && *path == self.folder.clone().join(name) && filter(name))
        };
        let (start, mut options, mut removed) =
            (format!("{}/{prefix}", self.folder), PaginatedListOptions::default(), 0);
        loop {
            let listed = self.bucket.list_paginated(Some(&start), options.clone()).await;
            let PaginatedListResult { result, page_token } =
                listed.map_err(|error| explain(error, "s3:ListBucket and s3:DeleteObject"))?;
            let paths: Vec<Path> = result.objects.into_iter().map(|object| object.location).filter(is_ours).collect();
            let deleted = self.bucket.delete_stream(stream::iter(paths).map(Ok).boxed()).try_collect::<Vec<_>>().await;
            removed += deleted.map_err(|error| explain(error, "s3:DeleteObject"))?.len();
            if page_token.is_none() {
                return Ok(removed);
            }
            options.page_token = page_token;
        }
    }

    async fn open(&self, name: &str) -> object_store::Result<GetResult> {
        self.bucket.get(&self.folder.clone().join(name)).await.inspect(|_| self.has_read.store(true, Relaxed))
    }
}

/// Whether a policy denied the request. Wrong credentials also get status 403, but with a code of their own, such as
/// `InvalidAccessKeyId` or `SignatureDoesNotMatch`.
fn is_access_denied(error: &Error) -> bool {
    matches!(error, Error::PermissionDenied { .. })
        && element(&error.to_string(), "Code").is_none_or(|code| code == "AccessDenied")
}

/// Keeps only the code and message of an error that S3 sent, because the rest can repeat the session token.
fn explain(error: Error, needed_permissions: &str) -> io::Error {
    let text = error.to_string();
    let Some(code) = element(&text, "Code") else { return io::Error::other(error) };
    let answer = format!("S3 answered {code} ({})", element(&text, "Message").unwrap_or("no message"));
    io::Error::other(match code {
        "AccessDenied" => format!("{answer}; allow {needed_permissions} for these credentials"),
        _ => answer,
    })
}

/// The text of an element of S3's XML error, which `object_store` passes on only inside its own message.
fn element<'a>(error: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = error.split_once(&format!("<{name}>"))?;
    rest.split_once('<').map(|(text, _)| text)
}
