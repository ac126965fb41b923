//! Tokens against transformers', and text that must stay text.

use proptest::prelude::*;
use rekindle_models::Tokenizer;
use serde_json::{Value, json};

use crate::fixture::{self, FAMILIES, Scratch};

fn inputs() -> Value {
    fixture::read_json(&fixture::path("inputs.json"))
}

fn tokenizer(family: &str) -> Tokenizer {
    fixture::open(family).tokenizer().unwrap()
}

#[test]
fn tokens_are_those_of_transformers() {
    let inputs = inputs();
    for (checkpoint, expected) in fixture::all_with_expected() {
        let (tokenizer, name) = (checkpoint.tokenizer().unwrap(), checkpoint.name());
        let passage = tokenizer.encode_raw(inputs["passage"].as_str().unwrap(), true).unwrap();
        assert_eq!(json!(passage), expected["tokens"], "{name}");
        assert_eq!(tokenizer.decode(&passage, false), inputs["passage"], "{name}");
        for (index, text) in inputs["texts"].as_array().unwrap().iter().enumerate() {
            let ids = tokenizer.encode_text(text.as_str().unwrap()).unwrap();
            assert_eq!(json!(ids), expected["texts"][index], "{name}: {text}");
        }
    }
}

#[test]
fn any_text_comes_back_from_its_tokens() {
    let (byte_level, pieces) = (tokenizer("llama"), tokenizer("mistral"));
    // SentencePiece cannot tell a leading space, or its own sign for a space, from those that it writes.
    proptest!(|(text in "[^ ▁][^▁]{0,40}")| {
        for tokenizer in [&byte_level, &pieces] {
            prop_assert_eq!(&tokenizer.decode(&tokenizer.encode_text(&text).unwrap(), false), &text);
        }
    });
}

#[test]
fn only_a_raw_prompt_may_spell_special_tokens() {
    for (checkpoint, _) in fixture::all_with_expected() {
        let tokenizer = checkpoint.tokenizer().unwrap();
        let specials: Vec<u32> = (0..tokenizer.vocab_size() as u32).filter(|&id| tokenizer.is_special(id)).collect();
        assert!(checkpoint.stop_tokens().iter().all(|stop| specials.contains(stop)));
        let spelled = tokenizer.decode(&specials, true);
        assert_eq!(tokenizer.encode_raw(&spelled, false).unwrap(), specials);
        assert_eq!(tokenizer.decode(&tokenizer.encode_text(&spelled).unwrap(), false), spelled);
    }
}

#[test]
fn text_cannot_merge_its_way_to_a_special_token() {
    let copy = Scratch::of("llama").set("tokenizer_config.json", json!({"pad_token": "Ġthe"}));
    let tokenizer = copy.open().unwrap().tokenizer().unwrap();
    assert!(tokenizer.is_special(tokenizer.token_id("Ġthe").unwrap()));
    assert_eq!(tokenizer.decode(&tokenizer.encode_text("of the work").unwrap(), false), "of the work");
}

#[test]
fn ids_beyond_the_tokenizer_spell_nothing() {
    let checkpoint = fixture::open("qwen3");
    let (tokenizer, last_row) = (checkpoint.tokenizer().unwrap(), checkpoint.spec().vocab_size as u32 - 1);
    assert!(tokenizer.vocab_size() <= last_row as usize);
    assert_eq!(tokenizer.decode(&[last_row, u32::MAX], true), "");
}

#[test]
fn a_huge_text_is_known_to_exceed_a_limit_from_its_start() {
    let text = inputs()["passage"].as_str().unwrap().repeat(60);
    for tokenizer in FAMILIES.map(tokenizer) {
        let count = tokenizer.encode_text(&text).unwrap().len();
        assert_eq!(tokenizer.exceeds(&text, count), None);
        let bound = tokenizer.exceeds(&text.repeat(1000), 500).unwrap();
        assert!(500 < bound && bound < count, "{bound} of {count}");
    }
}

#[test]
fn stop_tokens_come_from_the_generation_config_or_else_the_config_and_the_tokenizer() {
    let spelled = |copy: &Scratch| {
        let checkpoint = copy.open().unwrap();
        checkpoint.tokenizer().unwrap().decode(checkpoint.stop_tokens(), true)
    };
    let copy = Scratch::of("llama");
    assert_eq!(spelled(&copy), "<|end_of_text|><|eom_id|><|eot_id|>");
    let copy = copy.without("generation_config.json");
    assert_eq!(spelled(&copy), "<|eot_id|>");
    let copy = copy.set("tokenizer_config.json", json!({"eos_token": {"content": "<|eom_id|>"}}));
    assert_eq!(spelled(&copy), "<|eot_id|><|eom_id|>");
}

#[test]
fn the_tokenizer_s_eos_token_stops_a_reply_beside_those_of_the_generation_config() {
    let copy = Scratch::of("qwen3").set("generation_config.json", json!({"eos_token_id": 496}));
    assert_eq!(copy.open().unwrap().stop_tokens(), [496, 498]);

    let copy = copy.edit_json("tokenizer_config.json", |config| drop(config["eos_token"].take()));
    assert_eq!(copy.open().unwrap().stop_tokens(), [496]);
    let token_map = json!({"eos_token": {"content": "<|im_end|>"}}).to_string();
    let copy = copy.edit("special_tokens_map.json", |bytes| *bytes = token_map.into());
    assert_eq!(copy.open().unwrap().stop_tokens(), [496, 498]);
}

#[test]
fn the_tokens_that_end_an_infill_stop_a_reply() {
    let copy = Scratch::of("qwen3").edit_json("tokenizer.json", |file| {
        for (index, spelling) in (3..).zip(["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|fim_middle|>"]) {
            file["added_tokens"][index]["content"] = spelling.into();
        }
    });
    assert_eq!(copy.open().unwrap().stop_tokens(), [498, 496, 499, 500, 501]);
}

#[test]
fn the_tokens_that_end_a_turn_stop_a_reply_even_if_no_config_names_them() {
    let stops = |spellings: [&str; 3]| {
        let copy = Scratch::of("qwen3").edit_json("tokenizer.json", |file| {
            (3..).zip(spellings).for_each(|(index, spelling)| file["added_tokens"][index]["content"] = spelling.into());
        });
        let checkpoint = copy.open().unwrap();
        checkpoint.tokenizer().unwrap().decode(&checkpoint.stop_tokens()[2..], true)
    };
    assert_eq!(stops(["<|return|>", "<|end|>", "<|call|>"]), "<|return|><|call|>");
    assert_eq!(stops(["<|end|>", "<end_of_turn>", "<turn|>"]), "<|end|><end_of_turn><turn|>");
}

#[test]
fn gemma_3_s_image_placeholder_may_lie_beyond_the_embedding() {
    let copy = Scratch::of("llama").edit_json("tokenizer.json", |file| {
        let mut token = file["added_tokens"][0].clone();
        (token["id"], token["content"]) = (json!(512), json!("<image_soft_token>"));
        file["added_tokens"].as_array_mut().unwrap().push(token);
    });
    let ids = copy.open().unwrap().tokenizer().unwrap().encode_text("<image_soft_token>").unwrap();
    assert!(ids.len() > 1 && ids.iter().all(|&id| id < 512));
}

#[test]
fn an_added_piece_spells_its_spaces() {
    let piece = json!({"content": "▁the", "special": false, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false});
    let id = tokenizer("mistral").token_id("▁the").unwrap();
    let copy =
        Scratch::of("mistral").set("tokenizer_config.json", json!({"added_tokens_decoder": {id.to_string(): piece}}));
    assert_eq!(copy.open().unwrap().tokenizer().unwrap().token_bytes(id), b" the");
}
