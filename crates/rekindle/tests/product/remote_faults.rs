//! Remote stores that are down, hang or talk nonsense. The ecosystem suite runs the real ones.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rekindle_engine::{Device, Options, TierOptions};

use crate::support::{Desk, Outcome, bits, complete, document, engine, fixture, on, request, said, tokens};

const PASSWORD: &str = "hunter2";

/// A loopback server that sends `answer` for whatever it receives, and tells of each connection.
fn answering(answer: Vec<u8>) -> (SocketAddr, mpsc::Receiver<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (connected, connections)) = (listener.local_addr().unwrap(), mpsc::channel());
    thread::spawn(move || {
        for mut connection in listener.incoming().take(200).flatten() {
            let (_, answer) = (connected.send(()), answer.clone());
            connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            thread::spawn(move || {
                while connection.read(&mut [0; 1 << 16]).is_ok_and(|count| count > 0)
                    && connection.write_all(&answer).is_ok()
                {}
            });
        }
    });
    (address, connections)
}

#[test]
fn a_store_that_is_down_hangs_or_returns_garbage_is_a_miss_and_its_password_is_never_shown() {
    let desk = Desk::new();
    desk.save("document.txt", document(20));
    let cold = desk.ask(&["--cache-disk=0"]);
    let down = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let answers: [&[u8]; 5] = [
        b"",
        b"\xFF\x00 nonsense\r\n",
        b"$999999999999\r\nshort",
        b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nwrong",
        b"HTTP/1.1 500 Oops\r\ncontent-length: 0\r\n\r\n",
    ];
    let addresses = answers.map(|answer| answering(answer.to_vec()).0).into_iter().chain([down]);
    let check = |address: SocketAddr, url: String| {
        let mut command = desk.asking(&["--cache-disk=0", "--cache-remote", &url]);
        command.env("AWS_ENDPOINT", format!("http://{address}"));
        command.envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", PASSWORD)]);
        let outcome = Outcome::of(&mut command, "");
        let reply = outcome.objects().remove(0);
        assert_eq!((said(&reply), reply["cached_tokens"].as_u64()), (said(&cold), Some(0)));
        assert!(
            outcome.stderr.contains("remote cache") && !outcome.stderr.contains(PASSWORD),
            "{url}: {}",
            outcome.stderr
        );
    };
    thread::scope(|scope| {
        for address in addresses {
            for url in [format!("redis://user:{PASSWORD}@{address}"), "s3://bucket/folder".to_owned()] {
                scope.spawn(move || check(address, url));
            }
        }
    });
}

#[test]
fn neither_refusals_nor_help_nor_info_show_a_password() {
    let desk = Desk::new();
    let [right, wrong] = ["redis", "reddis"].map(|scheme| format!("{scheme}://:{PASSWORD}@127.0.0.1:1"));
    let refused = desk.run(&["chat", "Hi", "--cache-remote", &wrong]);
    refused.assert_refused(2, &["--cache-remote", "redis://"]);
    let with_variable = |arguments| Outcome::of(desk.command(arguments).env("REKINDLE_CACHE_REMOTE", &right), "");
    let (help, info) = (with_variable(&["chat", "--help"]), with_variable(&["cache", "info"]));
    assert!(info.stdout.contains("redis://127.0.0.1:1"));
    assert!(
        [refused, help, info].iter().all(|outcome| !format!("{}{}", outcome.stdout, outcome.stderr).contains(PASSWORD))
    );
}

#[test]
fn a_request_that_is_cancelled_during_a_load_frees_its_pages_and_others_go_on() {
    let (address, connections) = answering(Vec::new());
    let (model, other) = (fixture("llama"), request(tokens(1, 100), 20, 1));
    let alone = bits(&complete(&engine(&model, &on(Device::Cpu)), &other));

    let tiers = TierOptions { remote: Some(format!("redis://{address}").parse().unwrap()), ..TierOptions::default() };
    let engine = engine(&model, &Options { tiers, ..on(Device::Cpu) });
    let loading = engine.submit(request(tokens(0, 500), 20, 0)).unwrap();
    connections.recv_timeout(Duration::from_secs(60)).unwrap();
    drop(loading);
    assert_eq!(bits(&complete(&engine, &other)), alone);
    let freed = (0..6000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        engine.stats().pages.held == 0
    });
    assert!(freed && engine.stats().computed_tokens == 100 + 19);
}
