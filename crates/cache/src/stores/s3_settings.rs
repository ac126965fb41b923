//! The S3 client's settings, read from the `AWS_*` variables and checked before any client exists.

use std::io;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use url::Url;

/// The settings that each source of credentials needs, in the order in which `object_store` tries the sources. It
/// passes over an incomplete source, and after the last one it asks the cloud's metadata address for an instance role.
const CREDENTIAL_SOURCES: [&[Setting]; 5] = [
    &[Setting::AccessKeyId, Setting::SecretAccessKey],
    &[Setting::WebIdentityTokenFile, Setting::RoleArn],
    &[Setting::ContainerCredentialsRelativeUri],
    &[Setting::ContainerCredentialsFullUri, Setting::ContainerAuthorizationTokenFile],
    &[Setting::MetadataEndpoint],
];

/// A builder with the settings among these environment `variables`, unless they cannot work. It sends no request.
pub(super) fn read(variables: impl IntoIterator<Item = (String, String)>) -> io::Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new();
    for (name, value) in variables {
        // A secret that was read from a file often ends in a line break, which no HTTP header can hold.
        let value = value.trim();
        // Deployment templates leave unused variables empty. The client would take an empty one for a source.
        if name.starts_with("AWS_")
            && !value.is_empty()
            && let Ok(setting) = name.to_ascii_lowercase().parse()
        {
            builder = builder.with_config(setting, value);
        }
    }
    check_credentials(&builder)?;
    let is_plain_http = endpoint(&builder)?.is_some_and(|endpoint| endpoint.scheme() == "http");
    Ok(if is_plain_http { builder.with_allow_http(true) } else { builder })
}

/// The first source of which anything is set must be complete, so that the client never acts as another identity.
fn check_credentials(builder: &AmazonS3Builder) -> io::Result<()> {
    let is_set = |setting: &&Setting| builder.get_config_value(setting).is_some();
    let first_given = CREDENTIAL_SOURCES.iter().find_map(|source| Some((source, source.iter().find(is_set)?)));
    let Some((source, given)) = first_given else {
        return Err(io::Error::other(
            "it has no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an \
             instance role",
        ));
    };
    match source.iter().find(|setting| !is_set(setting)) {
        Some(missing) => {
            let (given, missing) = (variable(given), variable(missing));
            Err(io::Error::other(format!("{given} is set, but {missing} is not; set both or neither")))
        }
        None => Ok(()),
    }
}

/// The address of the store, if it is not AWS's own. The client panics on one that is not a URL.
fn endpoint(builder: &AmazonS3Builder) -> io::Result<Option<Url>> {
    let given = [Setting::S3Endpoint, Setting::Endpoint]
        .iter()
        .find_map(|setting| Some((variable(setting), builder.get_config_value(setting)?)));
    let parse = |(variable, address): (String, String)| {
        let url = Url::parse(&address).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| io::Error::other(format!("{variable} is not a URL; start it with https:// or http://")))
    };
    given.map(parse).transpose()
}

fn variable(setting: &Setting) -> String {
    setting.as_ref().to_ascii_uppercase()
}

/// No test here builds a client, since one with incomplete credentials would ask the metadata address.
#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: &str = "AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=secret";

    /// `variables` are written as in a shell.
    fn settings(variables: &str) -> Result<AmazonS3Builder, String> {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        read(pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))).map_err(|error| error.to_string())
    }

    #[test]
    fn half_a_source_of_credentials_is_refused_and_the_other_half_is_named() {
        for [first, second] in [
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
            ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
            ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
        ] {
            assert!(settings(&format!("{first}=x {second}=y")).is_ok());
            for (given, missing) in [(first, second), (second, first)] {
                for others in ["", &format!("{missing}="), "AWS_METADATA_ENDPOINT=http://127.0.0.1:1"] {
                    let refusal = settings(&format!("{given}=x {others}")).unwrap_err();
                    assert!(refusal.contains(&format!("{given} is set, but {missing} is not")), "{refusal}");
                }
            }
        }
    }

    #[test]
    fn an_empty_variable_is_no_source_of_credentials() {
        for variables in [
            "",
            "AWS_REGION=eu-west-1 AWS_SESSION_TOKEN=x AWS_SKIP_SIGNATURE=true",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=",
            "AWS_METADATA_ENDPOINT=",
            "AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY=\n",
        ] {
            assert!(settings(variables).unwrap_err().contains("no credentials"), "{variables}");
        }
        let web_identity = settings("AWS_ACCESS_KEY_ID= AWS_WEB_IDENTITY_TOKEN_FILE=token AWS_ROLE_ARN=role").unwrap();
        assert_eq!(web_identity.get_config_value(&Setting::AccessKeyId), None);
    }

    #[test]
    fn a_complete_source_is_accepted_whatever_is_set_of_later_ones() {
        for variables in [
            &format!("{KEYS} AWS_WEB_IDENTITY_TOKEN_FILE=token"),
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/v2/credentials AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token",
            "AWS_METADATA_ENDPOINT=http://127.0.0.1:1",
        ] {
            assert!(settings(variables).is_ok(), "{variables}");
        }
    }

    #[test]
    fn an_endpoint_that_is_not_a_url_is_refused() {
        for variable in ["AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3"] {
            for address in ["localhost:9000", "127.0.0.1:9000", "s3://bucket"] {
                let refusal = settings(&format!("{KEYS} {variable}={address}")).unwrap_err();
                assert!(refusal.starts_with(&format!("{variable} is not a URL")), "{refusal}");
            }
        }
    }
}
