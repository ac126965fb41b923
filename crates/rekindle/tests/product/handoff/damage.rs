//! Files that are cut, altered or made up. `REKINDLE_FUZZ_CASES` and `REKINDLE_FUZZ_SEED` make the fuzzing longer or other.

use rekindle_engine::{Device, Engine};
use rekindle_handoff::{ContextFile, Error};
use serde_json::{Value, json};

use super::{answer, from_text, open, pack};
use crate::support::{bits, document, engine, fixture, on, request};

/// A file taken apart as `docs/handoff.md` describes it.
#[derive(Clone)]
pub struct Parts {
    index: Value,
    pub header: Value,
    data: Vec<u8>,
}

impl Parts {
    fn of(file: &ContextFile) -> Self {
        let (length, rest) = file.as_bytes().split_first_chunk().unwrap();
        let (index, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let index: Value = serde_json::from_slice(index).unwrap();
        let header = serde_json::from_str(index["__metadata__"]["rekindle"].as_str().unwrap()).unwrap();
        Self { index, header, data: data.to_vec() }
    }

    pub fn tensor(&mut self, name: &str) -> &mut [u8] {
        let [start, end] = [0, 1].map(|side| self.index[name]["data_offsets"][side].as_u64().unwrap() as usize);
        &mut self.data[start..end]
    }

    /// The file with a checksum that is right again, as a faulty writer would make it.
    fn sealed(mut self, checksum_offset: usize) -> Vec<u8> {
        self.index["__metadata__"] = json!({"rekindle": self.header.to_string()});
        let index = self.index.to_string();
        let mut bytes = [&(index.len() as u64).to_le_bytes(), index.as_bytes(), &self.data].concat();
        let place = 8 + index.len() + checksum_offset;
        let checksum = blake3::Hasher::new().update(&bytes[..place]).update(&bytes[place + 32..]).finalize();
        bytes[place..place + 32].copy_from_slice(checksum.as_bytes());
        bytes
    }
}

pub fn forged(file: &ContextFile, edit: impl FnOnce(&mut Parts)) -> Vec<u8> {
    let mut parts = Parts::of(file);
    let checksum_offset = parts.index["checksum"]["data_offsets"][0].as_u64().unwrap() as usize;
    edit(&mut parts);
    parts.sealed(checksum_offset)
}

#[track_caller]
pub fn assert_refused(engine: &Engine, bytes: &[u8], cause: &str) {
    let refusal = ContextFile::read(bytes).and_then(|file| open(engine, &file)).err().expect("it is refused");
    assert!(refusal.to_string().contains(cause), "{refusal} lacks {cause:?}");
}

fn samples(engine: &Engine) -> Vec<ContextFile> {
    let recipes = [
        json!({"keep": 0.4, "bits": 3}),
        json!({}),
        json!({"keep": 0.4, "recompute": 0.1}),
        json!({"bits": 4, "no_text": true}),
        json!({"method": "digest", "codec": "zstd", "budget": 100}),
    ];
    recipes.map(|fields| pack(engine, &document(4), fields).unwrap()).into()
}

#[test]
fn a_file_that_is_cut_or_altered_anywhere_is_refused() {
    let engine = engine(&fixture("qwen2"), &on(Device::Cpu));
    let bytes = samples(&engine)[0].as_bytes().to_vec();
    for place in 0..bytes.len() {
        let mut altered = bytes.clone();
        altered[place] ^= 1 << (place % 8);
        assert!(matches!(ContextFile::read(&altered[..]), Err(Error::Refused(_))), "a bit of byte {place}");
        assert_refused(&engine, &bytes[..place], if place < 9 { "make one with" } else { "cut short" });
    }
    assert_refused(&engine, &[&bytes[..], b"\n"].concat(), "goes on after");
    assert_refused(
        &engine,
        &std::fs::read(fixture("llama") + "/model.safetensors").unwrap(),
        "not made by rekindle pack",
    );
}

#[test]
fn a_well_sealed_file_is_still_not_believed() {
    let engine = engine(&fixture("qwen2"), &on(Device::Cpu));
    let [lossy, whole, ..] = &samples(&engine)[..] else { unreachable!() };
    let steps = engine.stats().steps;
    assert!(ContextFile::read(&forged(lossy, |_| ())[..]).is_ok());
    let claims = [
        ("/version", json!(4), "upgrade Rekindle"),
        ("/kv/positions", json!(u64::MAX), "positions"),
        ("/kv/positions", json!(1 << 24), "lacks the tensor tokens"),
        ("/kv/layers", json!(1_000_000), "layers"),
        ("/kv/entries", json!(5), "marks other positions"),
        ("/kv/dtype", json!("I64"), "I64"),
        ("/recipe/bits", json!(200), "bits must be"),
        ("/recipe/method", json!("text"), "recipe"),
    ];
    for (field, claim, cause) in claims {
        assert_refused(&engine, &forged(lossy, |parts| *parts.header.pointer_mut(field).unwrap() = claim), cause);
    }
    let endless = |parts: &mut Parts| {
        let start = parts.data.len() as u64;
        parts.index["more"] = json!({"dtype": "U8", "shape": [1u64 << 50], "data_offsets": [start, start + (1 << 50)]});
    };
    assert_refused(&engine, &forged(lossy, endless), "it claims");
    assert_refused(&engine, &forged(lossy, |parts| parts.tensor("tokens").fill(0xFF)), "does not know");
    for (file, tensor) in [(whole, "values"), (whole, "keys"), (lossy, "key_ranges"), (lossy, "key_means")] {
        assert_refused(&engine, &forged(file, |parts| parts.tensor(tensor)[..4].fill(0xFF)), "not finite");
    }
    assert_eq!(engine.stats().steps, steps);
}

#[test]
fn fuzzed_files_are_refused_or_answered_and_spoil_nothing() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let mut rng = fastrand::Rng::with_seed(setting("REKINDLE_FUZZ_SEED", 1));
    let engine = engine(&fixture("qwen2"), &rekindle_engine::Options { cache_bytes: Some(1 << 19), ..on(Device::Cpu) });
    let (samples, healthy) = (samples(&engine), from_text(&engine, &document(9)));
    let expected = bits(&answer(&engine, &healthy));

    let (cases, mut opened) = (setting("REKINDLE_FUZZ_CASES", 3000), 0);
    for _ in 0..cases {
        let bytes = forged(&samples[rng.usize(..samples.len())], |parts| {
            for _ in 0..rng.usize(1..4) {
                let place = rng.usize(..parts.data.len());
                match rng.u8(..4) {
                    0 => mutate(&mut parts.index, &mut rng),
                    1 => parts.data[place..].iter_mut().take(rng.usize(1..40)).for_each(|byte| *byte = rng.u8(..)),
                    _ => mutate(&mut parts.header, &mut rng),
                }
            }
        });
        if let Ok(prompt) = ContextFile::read(&bytes[..]).and_then(|file| open(&engine, &file)?.ask("Why?")) {
            opened += u64::from(
                engine.submit(prompt.request(request(Vec::new(), 2, 0))).and_then(|reply| reply.wait()).is_ok(),
            );
        }
    }
    assert!((cases / 50..cases * 9 / 10).contains(&opened), "{opened} of {cases} were answered");
    assert!(engine.reset_cache().unwrap() && bits(&answer(&engine, &healthy)) == expected);
}

/// Replaces or removes one value somewhere in `value`.
fn mutate(value: &mut Value, rng: &mut fastrand::Rng) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let name = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            if rng.u8(..8) == 0 { drop(fields.remove(&name)) } else { mutate(&mut fields[&name], rng) }
        }
        Value::Array(items) if !items.is_empty() => {
            let index = rng.usize(..items.len());
            mutate(&mut items[index], rng);
        }
        _ => {
            let near = value.as_u64().unwrap_or(1);
            let numbers = [
                0,
                1,
                2,
                8,
                near.wrapping_add(1),
                near.wrapping_sub(1),
                near.wrapping_mul(2),
                near / 2,
                1 << 24,
                u64::MAX,
            ];
            let words = ["", "kv", "digest", "conversation", "document", "per_token", "F32", "BF16", "U8"];
            *value = match rng.u8(..8) {
                0 => json!(rng.bool()),
                1 => json!(rng.f64() * 3.0 - 1.0),
                _ if value.is_string() => json!(rng.choice(words)),
                _ => json!(rng.choice(numbers)),
            };
        }
    }
}
