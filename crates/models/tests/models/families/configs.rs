//! The families' checkpoints with other configs.

use std::fs;

use rekindle_kernels::Format;
use rekindle_kernels::reference::Reference;
use serde_json::json;

use super::{copy_of, text_config};
use crate::fixture::{self, Scratch};
use crate::parity::Case;

/// `copy` with an expectation that lies in it.
fn case(copy: &Scratch, expected: &str) -> Case {
    Case { checkpoint: copy.open().unwrap(), expected: fixture::read_json(&copy.file(expected)) }
}

#[test]
fn a_config_that_transformers_saved_again_means_the_same() {
    for folder in fixture::list("families") {
        let resaved = fs::read(folder.join("config-resaved.json")).unwrap();
        let copy = copy_of(&folder).edit("config.json", |bytes| *bytes = resaved);
        let opened = copy.open().unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        assert_eq!(opened.spec(), fixture::open_folder(&folder).unwrap().spec(), "{}", folder.display());
    }
}

#[test]
fn a_window_off_by_one_fails_the_check() {
    let mut checked = 0;
    for folder in fixture::list("families") {
        let groups = fixture::open_folder(&folder).unwrap().spec().kv_groups();
        let Some(window) = groups.iter().find_map(|group| group.window) else { continue };
        let copy = copy_of(&folder)
            .edit_json("config.json", |config| text_config(config)["sliding_window"] = json!(window + 1));
        let errors = case(&copy, "expected.json").errors(&mut Reference::new(Format::F32), 0);
        assert!(!errors.pass(Format::F32), "{}: {errors:?}", folder.display());
        checked += 1;
    }
    assert!(checked > 0);
}

/// transformers takes the short table for a short text. `factor` keeps the magnitude that the longer context had.
#[test]
fn long_rope_has_its_short_table_in_the_original_context() {
    let copy = Scratch::of("families/phi4-mini").edit_json("config.json", |config| {
        config["max_position_embeddings"] = json!(256);
        config["rope_scaling"]["factor"] = json!(16.0);
    });
    case(&copy, "expected-short.json").check(Reference::new(Format::F32));
}
