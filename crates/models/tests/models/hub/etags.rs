//! Cached files that do not match their ETags: a user's edits, and mirrors whose ETags only look like the Hub's.

use std::fs;
use std::os::unix::fs::symlink;

use sha1::{Digest, Sha1};

use super::{OFFLINE, User};
use crate::fixture::assert_says;
use crate::mock_hub::{ERROR_PAGE, Fault, Files, etag, fixture_files};

const MODEL: &str = "acme/qwen3";
const TEMPLATE: &str = "chat_template.jinja";

fn plain_sha1(content: &[u8]) -> String {
    Sha1::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unknown_hash(content: &[u8]) -> String {
    plain_sha1(&[b"salt", content].concat())
}

/// A cache as a tool that checks no hash fills it from such a mirror.
fn user_with_unknown_etags() -> User {
    let user = User::new();
    user.open(MODEL, &[]).unwrap();
    for (file, content) in fixture_files("qwen3").unwrap() {
        let (link, blobs) = (user.cached("qwen3", &file), user.folder("qwen3").join("blobs"));
        if fs::remove_file(&link).is_ok() {
            fs::rename(blobs.join(etag(&file, &content)), blobs.join(unknown_hash(&content))).unwrap();
            symlink(format!("../../blobs/{}", unknown_hash(&content)), link).unwrap();
        }
    }
    user
}

#[test]
fn every_edit_through_a_link_is_kept_when_the_file_is_downloaded_again() {
    let user = User::new();
    user.open(MODEL, &[]).unwrap();
    let (link, edits) = (user.cached("qwen3", TEMPLATE), ["One {{ messages }}", "Two"]);
    for edit in edits {
        fs::write(&link, edit).unwrap();
        user.open(MODEL, &[]).unwrap();
        assert!(fs::read(&link).unwrap() == fixture_files("qwen3").unwrap()[TEMPLATE]);
    }
    let folders = fs::read_dir(user.folder("qwen3").join(".rekindle/replaced")).unwrap();
    let mut kept =
        Vec::from_iter(folders.map(|folder| fs::read_to_string(folder.unwrap().path().join(TEMPLATE)).unwrap()));
    kept.sort();
    assert_eq!(kept, edits);
}

#[test]
fn a_mirror_may_give_the_plain_sha1() {
    let user = User::new();
    user.hub.set_faults(|_| Some(Fault::Etag(plain_sha1)));
    user.open(MODEL, &[]).unwrap();
    let link = user.cached("qwen3", TEMPLATE);
    assert!(fs::read_link(&link).unwrap().ends_with(plain_sha1(&fs::read(&link).unwrap())));
    user.assert_starts_without_a_request(MODEL);
}

#[test]
fn a_cached_model_with_etags_of_an_unknown_kind_stays_usable() {
    let user = user_with_unknown_etags();
    assert_eq!(user.open(MODEL, OFFLINE), Ok(Vec::new()));
    user.hub.set_faults(|_| Some(Fault::ErrorPage(503)));
    user.hub.take_requests();
    assert_eq!(user.open(MODEL, &[]), Ok(Vec::new()));
    assert_eq!(user.hub.take_requests().len(), 1);

    user.hub.set_faults(|_| Some(Fault::Etag(unknown_hash)));
    user.open(MODEL, &[]).unwrap();
    user.assert_starts_without_a_request(MODEL);
    assert!(!user.folder("qwen3").join(".rekindle/replaced").exists());
}

#[test]
fn an_error_page_is_refused_whatever_its_etag_and_however_often_it_is_sent() {
    for file in [TEMPLATE, "generation_config.json", "model.safetensors"] {
        for page in [ERROR_PAGE, br#"{"error": "Too many messages"}"#, b"Bad gateway"] {
            let user = user_with_unknown_etags();
            fs::write(user.cached("qwen3", file), page).unwrap();
            assert_says(user.open(MODEL, OFFLINE).unwrap_err(), &[file, "does not match its hash"]);

            let mut files: Files = fixture_files("qwen3").unwrap();
            files.insert(file.into(), page.into());
            user.hub.publish("qwen3", files);
            let header = "x-linked-etag: \"1111111111111111111111111111111111111111\"";
            user.hub.set_faults(move |request| (request.file == file).then_some(Fault::Header(header)));
            assert_says(user.open(MODEL, &[]).unwrap_err(), &[file, "does not have the hash"]);
        }
    }
}
