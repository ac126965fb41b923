//! Downloads from a Hub that refuses, stalls, breaks off or sends the wrong bytes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use super::{OFFLINE, User};
use crate::fixture::{self, assert_says};
use crate::mock_hub::{ERROR_PAGE, Fault, TOKEN, etag};

const TEMPLATE: &str = "chat_template.jinja";
const WEIGHTS: &str = "model.safetensors";

fn served(file: &str) -> Vec<u8> {
    fs::read(fixture::path("qwen3").join(file)).unwrap()
}

impl User {
    fn blob(&self, file: &str, suffix: &str) -> std::path::PathBuf {
        self.folder("qwen3").join("blobs").join(etag(file, &served(file)) + suffix)
    }

    #[track_caller]
    fn assert_completes(&self, file: &str, settings: &[(&str, &str)]) {
        self.open("acme/qwen3", settings).unwrap();
        assert!(fs::read(self.cached("qwen3", file)).unwrap() == served(file), "{file} differs");
    }
}

#[test]
fn nothing_enters_the_cache_unless_its_status_size_and_hash_are_right() {
    let cases = [
        (TEMPLATE, Fault::ErrorPage(429), "429 Too Many Requests"),
        (TEMPLATE, Fault::ErrorPage(200), "sent 30 bytes for a file of"),
        (TEMPLATE, Fault::ChangedByte, "does not have the hash"),
        (WEIGHTS, Fault::ErrorPage(403), "403 Forbidden"),
        (WEIGHTS, Fault::ChangedByte, "does not have the hash"),
    ];
    thread::scope(|scope| {
        for (file, fault, cause) in cases {
            scope.spawn(move || {
                let user = User::new();
                user.hub.spoil(file, fault);
                assert_says(user.open("acme/qwen3", &[]).unwrap_err(), &["could not download", file, cause]);
                for path in [user.cached("qwen3", file), user.blob(file, ""), user.blob(file, ".incomplete")] {
                    assert!(path.symlink_metadata().is_err(), "{path:?} after {cause}");
                }
                user.hub.recover();
                user.assert_completes(file, &[]);
            });
        }
    });
}

#[test]
fn a_passing_error_is_retried_and_a_long_wait_is_reported() {
    let (user, count) = (User::new(), AtomicUsize::new(0));
    user.hub.set_faults(move |request| {
        let is_early = request.file == TEMPLATE && count.fetch_add(1, Ordering::SeqCst) < 2;
        is_early.then_some(Fault::ErrorPage(503))
    });
    user.assert_completes(TEMPLATE, &[]);

    user.hub.set_faults(|_| Some(Fault::RateLimited));
    user.hub.take_requests();
    assert_says(user.open("acme/llama", &[]).unwrap_err(), &["429", "asks to wait 3600 seconds"]);
    assert_eq!(user.hub.take_requests().len(), 1);
}

#[test]
fn a_cached_error_page_is_never_used_and_is_replaced() {
    let user = User::new();
    user.open("acme/qwen3", &[]).unwrap();
    for file in [TEMPLATE, "config.json", "generation_config.json", "tokenizer.json", WEIGHTS] {
        fs::write(user.blob(file, ""), ERROR_PAGE).unwrap();
        assert_says(user.open("acme/qwen3", OFFLINE).unwrap_err(), &[file, "does not match its hash"]);
        user.assert_completes(file, &[]);
    }
    fs::write(user.blob(TEMPLATE, ""), ERROR_PAGE).unwrap();
    user.hub.spoil(TEMPLATE, Fault::ErrorPage(400));
    assert_says(user.open("acme/qwen3", &[]).unwrap_err(), &["could not download", TEMPLATE]);

    // The blob is still wrong when no snapshot links to it.
    user.hub.recover();
    fs::remove_file(user.cached("qwen3", TEMPLATE)).unwrap();
    user.assert_completes(TEMPLATE, &[]);
}

#[test]
fn a_file_that_the_user_put_in_a_link_s_place_is_left_alone() {
    let user = User::new();
    user.open("acme/qwen3", &[]).unwrap();
    fs::remove_file(user.cached("qwen3", TEMPLATE)).unwrap();
    fs::write(user.cached("qwen3", TEMPLATE), "mine").unwrap();
    assert_eq!(user.open("acme/qwen3", &[]), Ok(Vec::new()));
    assert_eq!(fs::read(user.cached("qwen3", TEMPLATE)).unwrap(), b"mine");
}

#[test]
fn a_download_that_is_cut_or_stalls_goes_on_from_where_it_stopped() {
    let step = served(WEIGHTS).len() / 6 + 1;
    for fault in [Fault::CutAfter(step), Fault::StalledAfter(step)] {
        let user = User::new();
        user.hub.spoil(WEIGHTS, fault);
        user.assert_completes(WEIGHTS, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]);
        let mut offsets = user.hub.take_offsets(WEIGHTS);
        // On a busy machine, a request may time out before its first byte and be repeated.
        offsets.dedup();
        assert_eq!(offsets, [0, 1, 2, 3, 4, 5].map(|part| part * step));
    }
}

#[test]
fn the_next_start_goes_on_from_where_a_failed_one_stopped() {
    for fault in [None, Some(Fault::IgnoredRange)] {
        let user = User::new();
        user.hub.set_faults(|request| {
            let fault = if request.range.is_none() { Fault::CutAfter(5000) } else { Fault::Closed };
            (request.is_download && request.file == WEIGHTS).then_some(fault)
        });
        assert_says(user.open("acme/qwen3", &[]).unwrap_err(), &["could not download", WEIGHTS, "try again"]);
        user.hub.set_faults(move |_| fault);
        user.hub.take_requests();
        user.assert_completes(WEIGHTS, &[]);
        assert_eq!(user.hub.take_offsets(WEIGHTS), [5000]);
    }
}

#[test]
fn a_partial_file_with_wrong_bytes_is_started_again() {
    let length = served(WEIGHTS).len();
    for (wrong_bytes, offsets) in [(30, &[30, 0][..]), (length, &[0]), (length + 1, &[0])] {
        let user = User::new();
        fs::create_dir_all(user.folder("qwen3").join("blobs")).unwrap();
        fs::write(user.blob(WEIGHTS, ".incomplete"), vec![b'x'; wrong_bytes]).unwrap();
        user.assert_completes(WEIGHTS, &[]);
        assert_eq!(user.hub.take_offsets(WEIGHTS), offsets);
    }
}

#[test]
fn a_hub_that_stalls_for_good_is_given_up() {
    let timeouts = [("HF_HUB_ETAG_TIMEOUT", "1"), ("HF_HUB_DOWNLOAD_TIMEOUT", "1")];
    thread::scope(|scope| {
        for (model, stalled_path) in
            [("acme/qwen3", "/resolve/"), ("acme/qwen3", "/signed/"), ("acme/gguf:F32", "/tree/")]
        {
            scope.spawn(move || {
                let user = User::new();
                user.hub.set_faults(move |request| request.path.contains(stalled_path).then_some(Fault::Silent));
                assert_says(user.open(model, &timeouts).unwrap_err(), &["could not download", "timed out"]);
            });
        }
    });
}

#[test]
fn a_cached_model_waits_once_for_a_stalled_hub_whatever_the_settings() {
    let user = User::new();
    user.open("acme/qwen3", &[]).unwrap();
    fs::remove_file(user.cached("qwen3", "generation_config.json")).unwrap();
    fs::remove_dir_all(user.folder("qwen3").join(".no_exist")).ok();
    user.hub.set_faults(|_| Some(Fault::Silent));
    user.hub.take_requests();
    assert_eq!(user.open("acme/qwen3", &[("HF_HUB_ETAG_TIMEOUT", "1000000000")]), Ok(Vec::new()));
    assert_eq!(user.hub.take_requests().len(), 1);
}

#[test]
fn a_second_process_waits_for_a_long_download_and_does_not_repeat_it() {
    let (user, (started, has_started)) = (User::new(), mpsc::channel());
    user.hub.set_faults(move |request| {
        let is_weights = request.is_download && request.file == WEIGHTS;
        // Longer than the ten seconds after which a client might give up on the lock.
        (is_weights && started.send(()).is_ok()).then_some(Fault::Delayed(Duration::from_secs(12)))
    });
    let download = || user.assert_completes(WEIGHTS, &[("HF_HUB_DOWNLOAD_TIMEOUT", "60")]);
    thread::scope(|scope| {
        scope.spawn(download);
        has_started.recv_timeout(Duration::from_secs(60)).unwrap();
        let lock =
            format!(".cache/huggingface/hub/.locks/models--acme--qwen3/{}.lock", etag(WEIGHTS, &served(WEIGHTS)));
        assert!(fs::File::open(user.path(&lock)).unwrap().try_lock().is_err(), "Python's lock is not held");
        download();
    });
    assert_eq!(user.hub.take_offsets(WEIGHTS), [0]);
}

#[test]
fn xet_is_not_used() {
    let user = User::new();
    let xet = "x-xet-hash: 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
    user.hub.set_faults(move |request| (request.file == WEIGHTS).then_some(Fault::Header(xet)));
    user.assert_completes(WEIGHTS, &[("HF_HUB_DISABLE_XET", "1")]);
    assert!(user.hub.take_requests().iter().all(|request| !request.path.contains("xet")));
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let user = User::new();
    user.hub.set_faults(|request| request.path.contains("/moved/").then_some(Fault::Redirected));
    for (model, opens) in [("private/qwen3", true), ("private/gguf:F32", true), ("private/moved:F32", false)] {
        assert_eq!(user.open(model, &[("HF_TOKEN", TOKEN)]).is_ok(), opens, "{model}");
        let requests = user.hub.take_requests();
        assert!(requests.iter().any(|request| request.is_to_storage));
        assert!(requests.iter().all(|request| request.has_token != request.is_to_storage), "{requests:?}");
    }
}

#[test]
fn the_token_does_not_follow_a_listing_s_next_page_to_another_server() {
    let user = User::new();
    user.hub
        .set_faults(|request| (request.file.is_empty() && !request.is_to_storage).then_some(Fault::NextPageAtStorage));
    user.open("private/gguf:F32", &[("HF_TOKEN", TOKEN)]).unwrap();
    let requests = user.hub.take_requests();
    assert!(requests.iter().any(|request| request.file.is_empty() && request.is_to_storage));
    assert!(requests.iter().all(|request| request.has_token != request.is_to_storage), "{requests:?}");

    user.hub.set_faults(|_| Some(Fault::NextPageAtStorage));
    assert_says(user.open("acme/gguf:F32", &[]).unwrap_err(), &["more than 200 pages"]);
}

#[test]
fn a_proxy_may_drop_the_length() {
    let user = User::new();
    user.hub.set_faults(|_| Some(Fault::NoLength));
    user.assert_completes(TEMPLATE, &[]);
}

#[test]
fn a_server_cannot_name_a_path_or_mix_two_commits() {
    for (file, header, cause) in [
        ("config.json", "x-repo-commit: ../../../outside", "as a commit or an ETag"),
        (WEIGHTS, "x-linked-etag: \"../../../outside\"", "as a commit or an ETag"),
        (WEIGHTS, "x-repo-commit: 1111111111111111111111111111111111111111", "no longer serves the cached revision"),
    ] {
        let user = User::new();
        user.hub.set_faults(move |request| (request.file == file).then_some(Fault::Header(header)));
        assert_says(user.open("acme/qwen3", &[]).unwrap_err(), &[file, cause]);
        assert!(!user.path(".cache/huggingface/outside").exists());
    }
}
