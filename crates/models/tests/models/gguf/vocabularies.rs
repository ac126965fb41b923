//! The kinds of tokenizer in GGUF files: on made-up vocabularies, and on those in llama.cpp's repository.

use std::path::PathBuf;
use std::{env, fs};

use rekindle_models::{Checkpoint, SamplingDefaults, Tokenizer};

use super::file::{Parts, string};
use crate::fixture::assert_says;

pub const NORMAL: i32 = 1;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
pub const BYTE: i32 = 6;

pub fn list(kind: u32, items: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let items: Vec<Vec<u8>> = items.map(|item| item.as_ref().to_vec()).collect();
    [&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat()
}

fn without_tokenizer(file: &str) -> Parts {
    let mut parts = Parts::of(file);
    parts.keys.retain(|(key, ..)| !key.starts_with("tokenizer."));
    parts
}

pub fn made_up(model: &str, groups: &[(i32, &[&str])], merges: &[&str]) -> Parts {
    made_up_in("mistral-F32", model, groups, merges)
}

/// A fixture with these tokens in place of its own. Their scores fall with their ids.
fn made_up_in(file: &str, model: &str, groups: &[(i32, &[&str])], merges: &[&str]) -> Parts {
    let tokens = || groups.iter().flat_map(|&(kind, spellings)| spellings.iter().map(move |text| (kind, text)));
    without_tokenizer(file)
        .set("tokenizer.ggml.model", 8, string(model))
        .set("tokenizer.ggml.tokens", 9, list(8, tokens().map(|(_, spelling)| string(spelling))))
        .set("tokenizer.ggml.token_type", 9, list(5, tokens().map(|(kind, _)| kind.to_le_bytes())))
        .set("tokenizer.ggml.scores", 9, list(6, (0..tokens().count()).map(|id| (-(id as f32)).to_le_bytes())))
        .set("tokenizer.ggml.merges", 9, list(8, merges.iter().map(string)))
        .set("tokenizer.ggml.bos_token_id", 4, 0u32.to_le_bytes())
        .set("tokenizer.ggml.eos_token_id", 4, 1u32.to_le_bytes())
}

fn spelled(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    ids.iter().map(|&id| String::from_utf8_lossy(tokenizer.token_bytes(id)).into_owned()).collect()
}

pub fn raw_tokens(checkpoint: &Checkpoint, text: &str) -> Vec<String> {
    let tokenizer = checkpoint.tokenizer().unwrap();
    spelled(&tokenizer, &tokenizer.encode_raw(text, true).unwrap())
}

pub fn stop_tokens(checkpoint: &Checkpoint) -> Vec<String> {
    spelled(&checkpoint.tokenizer().unwrap(), checkpoint.stop_tokens())
}

#[test]
fn each_pre_tokenizer_cuts_words_and_numbers_in_its_own_way() {
    // These take any word that is in the vocabulary as one token, which shows where they cut.
    let words = ["it's", "it", "'s", "ĠaB", "Ġa", "B", "Ġ", "123", "234", "1", "2", "3", "4"];
    for (name, expected) in [
        ("gpt-4o", &["it's", " a", "B", " ", "123", "4"][..]),
        ("llama-bpe", &["<s>", "it", "'s", " aB", " ", "123", "4"]),
        ("tekken", &["<s>", "it", "'s", " a", "B", " ", "1", "2", "3", "4"]),
        ("tekken-num3", &["<s>", "it", "'s", " a", "B", " ", "1", "234"]),
    ] {
        let parts = made_up("gpt2", &[(CONTROL, &["<s>", "</s>"]), (NORMAL, &words)], &[]);
        let checkpoint = parts.set("tokenizer.ggml.pre", 8, string(name)).open().unwrap();
        assert_eq!(raw_tokens(&checkpoint, "it's aB 1234"), expected, "{name}");
    }
}

#[test]
fn qwen35_keeps_a_combining_mark_with_its_letter() {
    // `Ì` and `ģ` stand for the two bytes of an acute accent, which NFC joins with `e` but not with `x`.
    let words = ["x", "Ì", "ģ", "Ìģ", "xÌģ", "Ã", "©", "Ã©"];
    let parts = |name| {
        made_up("gpt2", &[(CONTROL, &["<s>", "</s>"]), (NORMAL, &words)], &["Ì ģ", "x Ìģ", "Ã ©"]).set(
            "tokenizer.ggml.pre",
            8,
            string(name),
        )
    };
    let (old, new) = (parts("qwen2").open().unwrap(), parts("qwen35").open().unwrap());
    assert_eq!(raw_tokens(&old, "x\u{301}"), ["x", "\u{301}"]);
    assert_eq!(raw_tokens(&new, "x\u{301}"), ["x\u{301}"]);
    assert_eq!(raw_tokens(&new, "e\u{301}"), ["é"]);
}

#[test]
fn a_family_keeps_what_the_name_of_its_tokenizer_does_not_say() {
    let groups: [(i32, &[&str]); 2] = [(CONTROL, &["<s>", "<|im_end|>"]), (NORMAL, &["ab", "ĠĠ", "a", "b", "Ġ", "1"])];
    for (family, name, text, own, usual) in [
        ("smollm3", "smaug-bpe", "ab", &["ab"][..], &["a", "b"][..]),
        ("granitemoe", "refact", "a  1", &["a", " ", " ", "1"], &["a", "  ", "1"]),
        ("phi4", "dbrx", "a <|im_end|> b", &["a", "<|im_end|>", "b"], &["a", " ", "<|im_end|>", " ", "b"]),
    ] {
        for (file, expected) in [(format!("families/{family}"), own), ("mistral-F32".into(), usual)] {
            let parts = made_up_in(&file, "gpt2", &groups, &["Ġ Ġ"]).set("tokenizer.ggml.pre", 8, string(name));
            assert_eq!(raw_tokens(&parts.open().unwrap(), text), expected, "{name} in {file}");
        }
    }
}

#[test]
fn gemma_4_follows_its_listed_merges_and_its_markers_are_special() {
    let groups: [(i32, &[&str]); 4] = [
        (CONTROL, &["<bos>", "<eos>", "<turn|>"]),
        (USER_DEFINED, &["<|tool_response>", "<a|>"]),
        (NORMAL, &["▁a", "ab", "</s>", "▁", "a", "b", "<", "|", ">"]),
        (BYTE, &["<0x0A>"]),
    ];
    // By their scores, `▁a` would come before `ab`.
    let parts = made_up("gemma4", &groups, &["a b", "▁ a"]).set("tokenizer.ggml.add_bos_token", 7, [0]);
    let checkpoint = parts.open().unwrap();
    assert_eq!(raw_tokens(&checkpoint, "a ab a\n<a|>"), ["<bos>", "a", " ", "ab", " a", "\n", "<a|>"]);
    let tokenizer = checkpoint.tokenizer().unwrap();
    assert_eq!(spelled(&tokenizer, &tokenizer.encode_text("<a|>").unwrap()), ["<", "a", "|", ">"]);
    assert_eq!(stop_tokens(&checkpoint), ["<eos>", "<turn|>", "<|tool_response>"]);
}

#[test]
fn gemma_3_has_runs_of_spaces_and_html_tags_as_ordinary_tokens() {
    let groups: [(i32, &[&str]); 3] =
        [(CONTROL, &["<bos>", "<eos>", "<end_of_turn>"]), (USER_DEFINED, &["  ", "</s>"]), (NORMAL, &["▁a", "▁", "a"])];
    let checkpoint = made_up("llama", &groups, &[]).set("tokenizer.ggml.add_space_prefix", 7, [0]).open().unwrap();
    assert_eq!(raw_tokens(&checkpoint, "a a  a</s>"), ["<bos>", "a", " a", "  ", "a", "</s>"]);
    let tokenizer = checkpoint.tokenizer().unwrap();
    assert_eq!(tokenizer.decode(&tokenizer.encode_text(" a</s>").unwrap(), false), " a</s>");
    assert_eq!(stop_tokens(&checkpoint), ["<eos>", "<end_of_turn>"]);
}

#[test]
fn harmony_s_end_is_no_stop_token_even_if_the_file_names_it() {
    let parts = made_up("gpt2", &[(CONTROL, &["<|start|>", "<|return|>", "<|end|>", "<|call|>"])], &[])
        .set("tokenizer.ggml.pre", 8, string("gpt-4o"))
        .set("tokenizer.ggml.eot_token_id", 4, 2u32.to_le_bytes());
    assert_eq!(stop_tokens(&parts.open().unwrap()), ["<|return|>", "<|call|>"]);
}

#[test]
fn a_file_carries_sampling_defaults_and_suppressed_tokens() {
    let suppressing = |ids: [i32; 2]| {
        Parts::of("mistral-F32").set("tokenizer.ggml.suppress_tokens", 9, list(5, ids.map(i32::to_le_bytes).iter()))
    };
    let checkpoint = suppressing([7, 9])
        .set("general.sampling.temp", 6, 0.6f32.to_le_bytes())
        .set("general.sampling.top_k", 5, 64i32.to_le_bytes())
        .set("general.sampling.top_p", 6, 7f32.to_le_bytes())
        .set("general.sampling.penalty_repeat", 6, 1.05f32.to_le_bytes())
        .open()
        .unwrap();
    let expected = SamplingDefaults {
        temperature: Some(0.6),
        top_k: Some(64),
        repetition_penalty: Some(1.05),
        ..SamplingDefaults::default()
    };
    assert_eq!(checkpoint.processor().sampling_defaults(), expected);
    assert_eq!(checkpoint.processor().suppressed_tokens(), [7, 9]);
    assert_says(suppressing([7, 512]).open().unwrap_err(), &["suppress_tokens 512", "outside the vocabulary"]);
    assert_says(suppressing([7, -1]).open().unwrap_err(), &["suppress_tokens", "-1"]);
}

/// The tokenizer of a file that has only a vocabulary. It is put into a model with a large enough embedding.
fn tokenizer_of(file: &[u8]) -> Tokenizer {
    const ROWS: usize = 1 << 18;
    let mut parts = without_tokenizer("mistral-F32").without("llama.vocab_size").without("output.weight");
    parts.keys.extend(Parts::parse(file).keys.into_iter().filter(|(key, ..)| key.starts_with("tokenizer.")));
    let embedding = parts.tensor("token_embd.weight");
    embedding.bytes = vec![0; 4 * embedding.shape[0] as usize * ROWS];
    embedding.shape[1] = ROWS as u64;
    parts.open().unwrap().tokenizer().unwrap()
}

#[test]
#[ignore = "needs LLAMA_CPP, the folder of a checkout of llama.cpp"]
fn published_vocabularies_give_llama_cpp_s_expected_tokens() {
    let folder = PathBuf::from(env::var_os("LLAMA_CPP").expect("LLAMA_CPP names a checkout")).join("models");
    for name in ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact", "starcoder"] {
        let read = |ending: &str| fs::read(folder.join(format!("ggml-vocab-{name}.gguf{ending}"))).unwrap();
        let [texts, expected] = [".inp", ".out"].map(|ending| String::from_utf8(read(ending)).unwrap());
        let (tokenizer, mut checked) = (tokenizer_of(&read("")), 0);
        for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(expected.lines()) {
            // Here Rekindle follows transformers, which adds no second space.
            if tokenizer.strips_leading_space() && text.starts_with(' ') {
                continue;
            }
            // And here too: llama.cpp does not normalize Qwen's text to NFC.
            if name == "qwen35" && tokenizer.decode(&tokenizer.encode_raw(text, false).unwrap(), true) != text {
                continue;
            }
            let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode_raw(text, false).unwrap(), ids, "{name}: {text:?}");
            checked += 1;
        }
        assert!(checked > 20, "{name} has only {checked} texts");
    }
}
