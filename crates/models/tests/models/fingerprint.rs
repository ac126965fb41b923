//! What changes a fingerprint and what does not, with and without its memo.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use crate::fixture::{self, FAMILIES, Scratch};

fn of(copy: &Scratch, memo_dir: Option<&Path>) -> [u8; 32] {
    copy.open().unwrap().fingerprint(memo_dir).unwrap()
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// The fingerprint and the memo of a single weight file. A file that has only just been written gets none.
fn remembered(copy: &Scratch, memo_dir: &Path) -> ([u8; 32], PathBuf) {
    for _ in 0..100 {
        let fingerprint = of(copy, Some(memo_dir));
        if let [memo] = &files_in(memo_dir)[..] {
            return (fingerprint, memo.clone());
        }
        thread::sleep(Duration::from_millis(30));
    }
    panic!("no memo was written");
}

#[test]
fn a_copy_has_the_same_fingerprint_however_its_config_is_spelled() {
    for family in FAMILIES {
        let copy = Scratch::of(family).set("config.json", json!({"transformers_version": "9"}));
        assert_eq!(of(&copy, None), fixture::open(family).fingerprint(None).unwrap());
    }
}

/// Shared cache tiers find each other's pages only while every machine and version agrees on this.
#[test]
fn it_follows_its_definition_on_a_file_of_several_chunks() {
    let hash = |purpose, fields: &[(&str, &[u8])]| {
        let parts = fields.iter().flat_map(|(tag, value)| [tag.as_bytes(), value]);
        let bytes: Vec<u8> = parts.flat_map(|part| [&(part.len() as u64).to_le_bytes(), part].concat()).collect();
        blake3::derive_key(purpose, &bytes)
    };
    // A header may end in any number of spaces.
    let copy = Scratch::of("qwen3").edit("model.safetensors", |bytes| {
        let (header, padding) = (usize::from_le_bytes(*bytes.first_chunk().unwrap()), 35_000_001);
        *bytes = [&(header + padding).to_le_bytes(), &bytes[8..][..header], &vec![b' '; padding], &bytes[8 + header..]]
            .concat();
    });
    let weights = fs::read(copy.file("model.safetensors")).unwrap();
    let chunks: Vec<u8> = weights.chunks(16 << 20).flat_map(|chunk| *blake3::hash(chunk).as_bytes()).collect();
    let file = hash("rekindle file 1", &[("length", &weights.len().to_le_bytes()), ("chunks", &chunks)]);
    let sizes = [512, 4096, 64, 96, 2, 2, 1, 128].map(u64::to_le_bytes);
    let fields = [
        ("sizes", sizes.as_flattened()),
        ("switches", &[0, 0, 1, 0]),
        ("norm epsilon", &1e-6f32.to_le_bytes()),
        ("rope theta", &1e6f32.to_le_bytes()),
        ("weights", &file),
    ];
    assert_eq!(of(&copy, None), hash("rekindle decoder checkpoint 1", &fields));
}

#[test]
fn an_edited_config_or_shard_changes_it() {
    let edits = [
        json!({}),
        json!({"rope_theta": 1e4}),
        json!({"rms_norm_eps": 1e-5}),
        json!({"max_position_embeddings": 1024}),
        json!({"head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}),
        json!({"rope_scaling": {
            "rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 64,
        }}),
    ];
    let mut seen = Vec::from(edits.map(|fields| of(&Scratch::of("qwen2").set("config.json", fields), None)));
    for shard in 1..=3 {
        let file = format!("model-0000{shard}-of-00003.safetensors");
        seen.push(of(&Scratch::of("qwen2").edit(&file, |bytes| *bytes.last_mut().unwrap() ^= 1), None));
    }
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen.len(), 9);
}

#[test]
fn the_memo_is_private_and_is_reused() {
    let (copy, parent) = (Scratch::of("llama"), TempDir::new().unwrap());
    let dir = parent.path().join("new/memo");
    let (fingerprint, memo) = remembered(&copy, &dir);
    assert_eq!(fingerprint, of(&copy, None));
    assert_eq!(memo.extension().unwrap(), "hash");
    let written = memo.metadata().unwrap();
    assert_eq!([dir.metadata().unwrap().mode() & 0o077, written.mode() & 0o077], [0, 0]);

    assert_eq!(of(&copy, Some(&dir)), fingerprint);
    // Hashing again would have put a new file in its place.
    assert_eq!(memo.metadata().unwrap().ino(), written.ino());
}

#[test]
fn other_weights_under_the_same_name_size_and_date_are_noticed() {
    let (copy, dir) = (Scratch::of("llama"), TempDir::new().unwrap());
    let (before, memo) = remembered(&copy, dir.path());
    let stale = fs::read(&memo).unwrap();
    let file = File::options().write(true).open(copy.file("model.safetensors")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"other", 100_000).unwrap();
    file.set_modified(modified).unwrap();

    fs::remove_file(&memo).unwrap();
    let (after, _) = remembered(&copy, dir.path());
    fs::write(&memo, stale).unwrap();
    assert_ne!(after, before);
    assert_eq!(of(&copy, Some(dir.path())), after);
}

#[test]
fn a_damaged_or_unwritable_memo_is_a_miss() {
    let (copy, dir) = (Scratch::of("llama"), TempDir::new().unwrap());
    let (fingerprint, memo) = remembered(&copy, dir.path());
    let sound = fs::read(&memo).unwrap();
    let flipped = [&[!sound[0]], &sound[1..]].concat();
    for damaged in [&[], &sound[..40], &flipped[..]] {
        fs::write(&memo, damaged).unwrap();
        assert_eq!(of(&copy, Some(dir.path())), fingerprint);
        assert_eq!(fs::read(&memo).unwrap(), sound);
    }
    assert_eq!(of(&copy, Some(&memo.join("under a file"))), fingerprint);
}
