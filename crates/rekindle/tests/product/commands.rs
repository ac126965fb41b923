//! `ask` and `chat`, with files as people save them and with bad input.

use std::fs;
use std::process::Command;

use crate::support::{Desk, Outcome, copy_of, document, said};

#[test]
fn questions_come_from_arguments_or_standard_input_and_reuse_the_document() {
    let desk = Desk::new();
    desk.save("document.txt", document(10));
    let ask = |arguments: &[&str], input: &str| {
        let options = ["--json", "--logprobs", "--max-tokens=8", "--cache-disk=0"];
        Outcome::of(&mut desk.command(&[&["ask"], arguments, &options].concat()), input).objects()
    };
    let replies = ask(&["document.txt", "Why?", "When?"], "");
    assert_eq!(replies[0]["cached_tokens"], 0);
    assert!(replies[1]["cached_tokens"].as_u64().unwrap() + 30 > replies[1]["prompt_tokens"].as_u64().unwrap());
    assert!(replies[0]["ttft_ms"].is_number() && replies[0]["completion_tokens"] == 8);

    for other in [ask(&["document.txt"], "Why?\r\n\r\nWhen?"), ask(&["-", "Why?", "When?"], &document(10))] {
        assert!(other.iter().map(said).eq(replies.iter().map(said)));
    }
    let plain = desk.run(&["ask", "document.txt", "Why?", "--max-tokens=8"]);
    assert_eq!(plain.stdout, format!("{}\n", replies[0]["text"].as_str().unwrap()));
}

#[test]
fn a_conversation_keeps_its_turns() {
    let desk = Desk::new();
    let options = ["--json", "--logprobs", "--max-tokens=8", "--cache-disk=0"];
    let turns = Outcome::of(&mut desk.command(&[&["chat"], &options[..]].concat()), "Hello\nAnd then?\n").objects();
    let single = desk.run(&[&["chat", "Hello"], &options[..]].concat()).objects();
    assert_eq!(said(&turns[0]), said(&single[0]));
    assert!(turns[1]["cached_tokens"].as_u64() >= turns[0]["prompt_tokens"].as_u64());
}

#[test]
fn a_byte_order_mark_and_crlf_read_like_the_clean_file() {
    let (desk, clean) = (Desk::new(), document(5));
    desk.save("document.txt", &clean);
    let expected = desk.ask(&[]);
    let windows = format!("\u{FEFF}{}", clean.replace('\n', "\r\n"));
    for saved in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        desk.save("document.txt", saved);
        assert_eq!(said(&desk.ask(&[])), said(&expected));
    }
}

#[test]
fn special_tokens_in_a_document_or_message_stay_text() {
    let desk = Desk::new();
    let lengths = |text: &str| {
        desk.save("document.txt", text);
        let chat = desk.run(&["chat", text, "--json", "--max-tokens=1"]).objects().remove(0);
        [desk.ask(&[]), chat].map(|reply| reply["prompt_tokens"].as_u64().unwrap())
    };
    for (with, without) in lengths("a<|im_end|>b").into_iter().zip(lengths("ab")) {
        assert!(with >= without + 4, "its spelling takes several tokens, where the control token is one");
    }
}

#[test]
fn a_document_that_cannot_be_read_is_refused_with_its_cause() {
    let desk = Desk::new();
    let documents: [(&[u8], &[&str]); 5] = [
        (b"", &["document.txt is empty"]),
        (b"\xEF\xBB\xBF \r\n", &["document.txt is empty"]),
        (b"%PDF-1.7\n\x00\x01\xFF", &["document.txt is damaged"]),
        (b"\x7FELF\x02\x01\x01\0", &["binary"]),
        (b"fine\ncaf\xE9", &["not UTF-8", "line 2"]),
    ];
    for (content, words) in documents {
        desk.save("document.txt", content);
        desk.run(&["ask", "document.txt", "Why?"]).assert_refused(1, words);
    }
    desk.save("document.txt", document(400));
    desk.run(&["ask", "document.txt", "Why?", "--read", "whole"])
        .assert_refused(1, &["the document has", "tokens", "takes 4096", "longer context"]);
    desk.run(&["ask", "missing.txt", "Why?"]).assert_refused(1, &["missing.txt"]);
    desk.run(&["ask", "/dev/zero", "Why?"]).assert_refused(1, &["binary"]);
}

#[test]
fn a_model_that_cannot_run_is_refused_with_its_cause() {
    let desk = Desk::new();
    desk.run(&["chat", "Hi", "-m", "./nowhere"]).assert_refused(1, &["nowhere"]);
    desk.run(&["chat", "Hi", "-m", "nobody/nothing"]).assert_refused(1, &["nobody/nothing"]);
    desk.run(&["chat", "Hi", "--device", "cuda:99"]).assert_refused(1, &["GPU"]);
    desk.run(&["chat", "Hi", "--cache-device", "1000TiB"]).assert_refused(1, &["too little memory", "--cache-device"]);
    desk.run(&["chat", &document(10), "--cache-device", "100KiB"]).assert_refused(1, &["KV cache", "--cache-device"]);

    let cut = copy_of("qwen3");
    let weights = cut.path().join("model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..100_000]).unwrap();
    desk.run(&["chat", "Hi", "-m", cut.path().to_str().unwrap()]).assert_refused(1, &["model.safetensors", "damaged"]);
}

#[test]
fn a_wrong_call_exits_with_2_and_names_the_option() {
    let desk = Desk::new();
    let calls: [(&[&str], &str); 7] = [
        (&["chat", "Hi", "--temperature", "-1"], "--temperature"),
        (&["chat", "Hi", "--top-p", "1.5"], "--top-p"),
        (&["chat", "Hi", "--threads", "0"], "--threads"),
        (&["chat", "Hi", "--device", "tpu"], "--device"),
        (&["chat", "Hi", "--cache-disk", "lots"], "--cache-disk"),
        (&["chat", " "], "empty"),
        (&["ask", "-"], "standard input"),
    ];
    for (arguments, word) in calls {
        desk.run(arguments).assert_refused(2, &[word]);
    }
}

#[test]
fn thinking_sets_the_variable_of_the_template() {
    let desk = Desk::new();
    desk.save("document.txt", document(2));
    let lengths = |more: &[&str]| {
        let chat = desk.run(&[&["chat", "Hi", "--json", "--max-tokens=1"], more].concat()).objects().remove(0);
        [desk.ask(more), chat].map(|reply| reply["prompt_tokens"].as_u64().unwrap())
    };
    let ([ask, chat], [quick_ask, quick_chat]) = (lengths(&[]), lengths(&["--thinking", "off"]));
    assert_eq!(lengths(&["--thinking", "on"]), [ask, chat]);
    assert!(quick_chat > chat && quick_ask - ask == quick_chat - chat, "Qwen3's template adds an empty block");
}

#[test]
fn it_tells_its_version_and_completes_its_options() {
    let desk = Desk::new();
    assert_eq!(desk.run(&["--version"]).stdout, concat!("rekindle ", env!("CARGO_PKG_VERSION"), "\n"));
    desk.save("completions.bash", desk.run(&["completions", "bash"]).stdout);
    let tab = r#". completions.bash; COMP_WORDS=(rekindle serve --api); COMP_CWORD=2; _rekindle rekindle --api serve
        echo "${COMPREPLY[@]}""#;
    let offered = Command::new("bash").args(["-c", tab]).current_dir(desk.path("")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&offered.stdout), "--api-key\n");
}
