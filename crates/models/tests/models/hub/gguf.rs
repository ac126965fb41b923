//! Which file of a GGUF repository a name stands for, and what is downloaded of a file that cannot run.

use std::collections::BTreeSet;

use super::{OFFLINE, User};
use crate::fixture::assert_says;
use crate::gguf::file::{Parts, original, string};
use crate::mock_hub::{Fault, Files, fixture_files};

fn repository(names: &[&str]) -> Files {
    let content = |name: &str| if name.ends_with(".gguf") { original("qwen2-Q4_0") } else { b"{}".into() };
    names.iter().map(|&name| (name.to_owned(), content(name))).collect()
}

/// The files whose download was reported.
fn downloaded(progress: Vec<String>) -> Vec<String> {
    let files = BTreeSet::from_iter(progress.iter().map(|line| line.split(' ').nth(1).unwrap().to_owned()));
    files.into_iter().collect()
}

#[test]
fn a_name_resolves_as_in_llama_cpp_and_then_starts_without_a_request() {
    let side_files = ["dflash-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "m-Q8_0.gguf", "m-mtp-Q8_0.gguf", "mtp-m-Q8_0.gguf"];
    let cases: [(&[&str], &str, &str); 9] = [
        (&["m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"], "", "m-Q4_K_M.gguf"),
        (&["config.json", "m-F16.gguf", "m-q8_0.gguf", "mtp-m-Q4_K_M.gguf"], "", "m-q8_0.gguf"),
        (&["imatrix.gguf", "m-BF16.gguf", "m-Q6_K.gguf", "mmproj-Q8_0.gguf"], "", "m-BF16.gguf"),
        (&side_files, ":Q8_0", "m-Q8_0.gguf"),
        (&side_files, ":m-mtp-Q8_0.gguf", "m-mtp-Q8_0.gguf"),
        (&["m-Q5_K_M-imat.gguf", "m-Q6_K-imat.gguf"], ":q5_k_m", "m-Q5_K_M-imat.gguf"),
        (&["m-Q5_K_M-imat.gguf", "m-Q5_K_M.gguf"], ":Q5_K_M", "m-Q5_K_M.gguf"),
        (&["BF16/m.gguf", "F16/m.gguf"], ":F16", "F16/m.gguf"),
        (&["m-imatrix-Q4_0.gguf", "m-imatrix-Q8_0.gguf"], ":Q4_0", "m-imatrix-Q4_0.gguf"),
    ];
    for (files, tag, expected) in cases {
        let (user, model) = (User::new(), format!("acme/m-GGUF{tag}"));
        user.hub.publish("m-GGUF", repository(files));
        assert_eq!(downloaded(user.open(&model, &[]).unwrap()), [expected]);
        user.assert_starts_without_a_request(&model);
    }
}

#[test]
fn the_default_does_not_depend_on_the_cache_unless_the_hub_is_out_of_reach() {
    let user = User::new();
    user.open("acme/gguf:F32", &[]).unwrap();
    assert_eq!(user.open("acme/gguf", OFFLINE), Ok(Vec::new()));
    user.hub.set_faults(|_| Some(Fault::Closed));
    assert_eq!(user.open("acme/gguf", &[]), Ok(Vec::new()));
    user.hub.recover();
    assert_eq!(downloaded(user.open("acme/gguf", &[]).unwrap()), ["qwen3-Q4_K_M.gguf"]);
}

#[test]
fn without_a_tag_safetensors_come_before_gguf() {
    let user = User::new();
    user.hub
        .publish("both", fixture_files("llama").unwrap().into_iter().chain(repository(&["m-Q4_K_M.gguf"])).collect());
    user.open("acme/both:Q4_K_M", &[]).unwrap();
    assert!(downloaded(user.open("acme/both", &[]).unwrap()).contains(&"model.safetensors".to_owned()));
}

#[test]
fn a_tag_that_finds_no_file_says_what_there_is() {
    let user = User::new();
    user.hub.publish("imat", repository(&["m-Q5_K_M-imat.gguf", "m-Q6_K-imat.gguf", "mtp-m-Q8_0.gguf"]));
    user.hub.publish("empty", repository(&["README.md"]));
    for (model, words) in [
        ("acme/gguf:Q3_K_M", "choose among BF16, F32, Q4_0, Q4_K_M"),
        ("acme/imat:Q8_0", "choose among Q5_K_M, Q6_K"),
        ("acme/empty", "has no config.json"),
        ("acme/llama:Q8_0", "no GGUF files"),
        ("acme/lama:Q8_0", "check the spelling"),
        ("gated/gguf:Q4_0", "restricted"),
    ] {
        assert_says(user.open(model, &[]).unwrap_err(), &[words]);
    }
}

#[test]
fn a_file_that_cannot_run_is_refused_from_its_header() {
    let qwen3 = || Parts::of("qwen3-Q4_K_M");
    let mut of_another_type = qwen3();
    of_another_type.tensor("blk.1.ffn_up.weight").kind = 18;
    let whole = |parts: Parts| Files::from([("m-Q4_K_M.gguf".to_owned(), parts.bytes())]);
    let split = |parts: Parts| {
        Files::from_iter((1..).zip(parts.split()).map(|(n, part)| (format!("m-Q4_K_M-0000{n}-of-00002.gguf"), part)))
    };
    let cases = [
        (whole(qwen3().set("general.architecture", 8, string("mamba2"))), "mamba2"),
        (whole(qwen3().set("tokenizer.ggml.pre", 8, string("bloom"))), "bloom"),
        (whole(qwen3().set("prism.hadamard.version", 4, 1u32.to_le_bytes())), "prism.hadamard"),
        (split(of_another_type), "IQ3_XXS"),
    ];
    for (files, cause) in cases {
        let user = User::new();
        user.hub.publish("m", files);
        assert_says(user.open("acme/m:Q4_K_M", &[]).unwrap_err(), &[cause, "not supported"]);
        for request in user.hub.take_requests().iter().filter(|request| request.is_download) {
            assert!(matches!(request.range, Some((0, Some(..65_536)))), "{request:?}");
        }
        assert!(!user.folder("m").join("blobs").exists());
    }

    let user = User::new();
    user.hub.publish("m", split(qwen3().set("general.description", 8, string(vec![b' '; 300_000]))));
    assert_eq!(downloaded(user.open("acme/m:Q4_K_M", &[]).unwrap()).len(), 2, "a header of several requests is read");
}
