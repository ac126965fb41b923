//! Entries as objects in an S3 bucket, which keeps them until its lifecycle rules say otherwise.

use std::io;

use futures_util::{StreamExt, TryStreamExt, future};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, Result, RetryConfig};
use url::Url;

use super::is_name;

/// Each names a source of credentials. With none, the client would ask the cloud's metadata address unbidden.
const CREDENTIAL_SETTINGS: [Setting; 5] = [
    Setting::AccessKeyId,
    Setting::WebIdentityTokenFile,
    Setting::ContainerCredentialsRelativeUri,
    Setting::ContainerAuthorizationTokenFile,
    Setting::MetadataEndpoint,
];

pub(super) struct S3 {
    bucket: AmazonS3,
    folder: Path,
}

impl S3 {
    /// The endpoint, region and credentials come from the `AWS_*` variables.
    pub fn new(url: &Url) -> io::Result<Self> {
        Self::configured(AmazonS3Builder::from_env(), url)
    }

    fn configured(mut builder: AmazonS3Builder, url: &Url) -> io::Result<Self> {
        if CREDENTIAL_SETTINGS.iter().all(|setting| builder.get_config_value(setting).is_none()) {
            return Err(io::Error::other(
                "it has no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an instance role",
            ));
        }
        let endpoint = builder.get_config_value(&Setting::S3Endpoint).or(builder.get_config_value(&Setting::Endpoint));
        if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
            builder = builder.with_allow_http(true);
        }
        let retry = RetryConfig { max_retries: 1, ..RetryConfig::default() };
        let bucket = builder.with_bucket_name(url.host_str().unwrap_or_default()).with_retry(retry).build()?;
        Ok(Self { bucket, folder: Path::from_url_path(url.path()).map_err(io::Error::other)?.join("rekindle") })
    }

    pub async fn get(&self, name: &str, into: &mut [u8]) -> Result<Option<usize>> {
        let object = match self.bucket.get(&self.folder.clone().join(name)).await {
            Err(Error::NotFound { .. }) => return Ok(None),
            object => object?,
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

    pub async fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.bucket.put(&self.folder.clone().join(name), bytes.to_vec().into()).await.map(drop)
    }

    pub async fn clear(&self, prefix: &str) -> Result<usize> {
        let (folder, prefix) = (self.folder.clone(), prefix.to_owned());
        let ours = move |path: &Path| {
            path.filename()
                .is_some_and(|name| is_name(name) && name.starts_with(&prefix) && *path == folder.clone().join(name))
        };
        let paths = self
            .bucket
            .list(Some(&self.folder))
            .map_ok(|object| object.location)
            .try_filter(move |path| future::ready(ours(path)));
        self.bucket.delete_stream(paths.boxed()).try_fold(0, |count, _| future::ok(count + 1)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_without_credentials_is_never_made() {
        let refusal = S3::configured(AmazonS3Builder::new(), &"s3://bucket".parse().unwrap()).err().unwrap();
        assert!(refusal.to_string().contains("AWS_ACCESS_KEY_ID"));
    }
}
