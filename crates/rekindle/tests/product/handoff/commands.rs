//! `rekindle pack`, `inspect`, and `ask` on a context file; and the same through the library.

use std::fs;

use rekindle::{ContextFile, Device, ErrorKind, Generation, Method, Model, Packing};

use crate::support::{Desk, Outcome, document, fixture, said};

fn desk() -> Desk {
    let desk = Desk::new();
    desk.save("document.txt", document(20));
    desk
}

fn ask(desk: &Desk, source: &str, more: &[&str]) -> Outcome {
    desk.run(
        &[&["ask", source, "Why?", "--json", "--logprobs", "--max-tokens", "8", "--cache-disk", "0"], more].concat(),
    )
}

#[test]
fn a_packed_document_answers_as_the_document_does_without_being_read() {
    let desk = desk();
    let packed = desk.run(&["pack", "document.txt", "-o", "any name", "--json"]).objects().remove(0);
    assert_eq!(packed["bytes"], fs::metadata(desk.path("any name")).unwrap().len());
    assert_eq!(desk.run(&["inspect", "any name", "--json"]).objects(), std::slice::from_ref(&packed));

    let [plain, received] = ["document.txt", "any name"].map(|source| ask(&desk, source, &[]).objects().remove(0));
    assert_eq!((said(&received), &received["cached_tokens"]), (said(&plain), &packed["kv"]["positions"]));
    let interactive =
        Outcome::of(&mut desk.command(&["ask", "any name", "--json", "--logprobs", "--max-tokens", "8"]), "Why?\n");
    assert_eq!(said(&interactive.objects()[0]), said(&plain));

    let other = fixture("llama");
    let [plain, received] = ["document.txt", "any name"].map(|source| ask(&desk, source, &["-m", &other]));
    assert_eq!(said(&received.objects()[0]), said(&plain.objects()[0]));
    assert!(received.stderr.contains("its text is read instead"), "{}", received.stderr);
}

#[test]
fn a_file_passes_through_a_pipe_and_text_needs_no_model() {
    let desk = desk();
    let mut sender =
        desk.command(&["pack", "document.txt", "-o", "-", "--method", "text", "-m", "absent"]).spawn().unwrap();
    let received = desk.command(&["inspect", "-"]).stdin(sender.stdout.take().unwrap()).output().unwrap();
    assert!(sender.wait().unwrap().success());
    assert!(String::from_utf8(received.stdout).unwrap().contains("--method text"));
}

#[test]
fn contradictory_options_are_refused_before_a_model_is_loaded() {
    let desk = desk();
    for (options, blamed) in [
        ("--method text --bits 4", "--bits"),
        ("--method summary --keep 0.5", "--keep"),
        ("--method text --no-text", "--no-text"),
        ("--method text --budget 9", "--budget"),
        ("--method extract --max-lookups 2", "--max-lookups"),
        ("--method truncate --question why", "--question"),
        ("--budget 100", "--budget"),
        ("--codec zstd", "--codec"),
        ("--select recent", "--select"),
        ("--recompute 0.1", "--recompute"),
        ("--keep 0.5 --recompute 0.1 --no-text", "--recompute"),
        ("--keep 0.5 --select stride --question why", "--question"),
        ("--question why", "--question"),
        ("--keep 25", "--keep"),
        ("--keep 0", "--keep"),
        ("--keep NaN", "--keep"),
        ("--bits 5", "--bits"),
    ] {
        let arguments: Vec<_> = "pack document.txt -o out.ctx -m absent".split(' ').chain(options.split(' ')).collect();
        desk.run(&arguments).assert_refused(2, &[&format!("error: {blamed} ")]);
    }
    assert!(!desk.path("out.ctx").exists());
}

#[test]
fn a_wrong_path_or_file_loses_nothing() {
    let desk = desk();
    desk.run(&["pack", "document.txt", "-o", "./document.txt"]).assert_refused(2, &["is an input"]);
    desk.run(&["pack", "document.txt", "-o", "absent/a.ctx"]).assert_refused(1, &["no folder absent"]);
    desk.run(&["pack", "document.txt", "-o", "."]).assert_refused(1, &["not an ordinary file"]);
    desk.run(&["pack", "document.txt", "-o", "absent/"]).assert_refused(1, &["names a folder"]);
    desk.run(&["inspect", "document.txt"]).assert_refused(1, &["document.txt", "rekindle pack"]);

    assert_eq!(desk.run(&["pack", "document.txt", "-o", "a.ctx", "--bits", "4"]).status, 0);
    let bytes = fs::read(desk.path("a.ctx")).unwrap();
    desk.save("long.txt", document(400));
    desk.run(&["pack", "long.txt", "-o", "a.ctx", "--read", "whole"]).assert_refused(1, &["the document has"]);
    desk.run(&["pack", "a.ctx", "-o", "b.ctx"]).assert_refused(1, &["a.ctx is a context file"]);
    assert_eq!(fs::read(desk.path("a.ctx")).unwrap(), bytes);

    desk.save("cut.ctx", &bytes[..bytes.len() / 2]);
    ask(&desk, "cut.ctx", &["-m", "absent"]).assert_refused(1, &["cut.ctx", "cut short"]);
}

#[test]
fn the_library_hands_off_too() {
    let (desk, text, generation) = (desk(), document(20), Generation::default().max_tokens(8).logprobs(1));
    let load = || {
        Model::loader(&fixture("qwen3")).device(Device::Cpu).cache_dir(desk.path("cache")).cache_disk(0).load().unwrap()
    };
    let (sender, receiver) = (load(), load());
    sender.pack(&text, &Packing::default()).unwrap().save(desk.path("a.ctx")).unwrap();
    let file = ContextFile::open(desk.path("a.ctx")).unwrap();
    assert!(file.is_lossless() && file.method() == Method::Kv);

    let documents = [sender.document(&text).unwrap(), receiver.unpack(&file).unwrap()];
    let [plain, received] =
        documents.each_ref().map(|document| document.ask("Why?", &generation).unwrap().wait().unwrap());
    assert_eq!((received.tokens, received.cached_tokens), (plain.tokens, documents[0].tokens()));

    let kinds = [
        sender.pack(&text, &Packing::default().method(Method::Notes).bits(4)).err(),
        ContextFile::read(&file.as_bytes()[1..]).err(),
        ContextFile::open(desk.path("absent.ctx")).err(),
    ];
    assert_eq!(
        kinds.map(|error| error.unwrap().kind()),
        [ErrorKind::InvalidInput, ErrorKind::ContextFile, ErrorKind::Io]
    );
}
