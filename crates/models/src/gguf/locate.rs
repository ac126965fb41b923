//! What the names of GGUF files say: which one a tag such as `Q4_K_M` means, and which belong together.

use std::collections::BTreeSet;

/// The name without its extension and its part's number, and how many parts there are.
fn split(name: &str) -> Option<(&str, Option<usize>)> {
    let stem = name.strip_suffix(".gguf")?;
    let number = |digits: &str| digits.parse().ok().filter(|&number: &usize| digits.len() == 5 && number > 0);
    let numbered = stem.rsplit_once("-of-").and_then(|(start, count)| {
        let (stem, part) = start.rsplit_once('-')?;
        Some((stem, Some(number(part).and(number(count))?)))
    });
    numbered.or(Some((stem, None)))
}

/// The names of all parts, if `name` is like `model-00002-of-00003.gguf`.
pub fn parts(name: &str) -> Option<impl Iterator<Item = String>> {
    let (stem, count) = split(name)?;
    count.map(|count| (1..=count).map(move |part| format!("{stem}-{part:05}-of-{count:05}.gguf")))
}

/// The file among `files` whose name ends in `tag`, or the first part of it. The error says what there is instead.
pub fn choose<'a>(files: &'a [String], tag: &str) -> Result<&'a str, String> {
    let models = files.iter().filter(|file| !file.contains("mmproj")).filter_map(|file| Some((split(file)?, &**file)));
    let mut models: Vec<_> = models.collect();
    // A whole file comes before a split one of the same name.
    models.sort_unstable();
    models.dedup_by_key(|((stem, _), _)| *stem);
    let tag = split(tag).map_or(tag, |(stem, _)| stem).to_ascii_lowercase();
    let before_tag = |stem: &str| stem.to_ascii_lowercase().strip_suffix(&tag).map(|start| start.chars().next_back());
    let ending_so = |separators: &[Option<char>]| -> Vec<_> {
        models.iter().filter(|((stem, _), _)| before_tag(stem).is_some_and(|last| separators.contains(&last))).collect()
    };
    let named = ending_so(&[None]);
    match &*if named.is_empty() { ending_so(&['-', '.', '_', '/'].map(Some)) } else { named } {
        [(_, file)] => Ok(file),
        [] if models.is_empty() => {
            Err("it has no GGUF files; name a repository that does, which often ends in -GGUF".into())
        }
        [] => {
            let tags: BTreeSet<_> =
                models.iter().filter_map(|((stem, _), _)| stem.rsplit(['-', '.', '/']).next()).collect();
            Err(format!("choose among {}", Vec::from_iter(tags).join(", ")))
        }
        several => {
            let names: Vec<_> = several.iter().map(|(_, file)| *file).collect();
            Err(format!("several match; put one of these after the colon: {}", names.join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_the_whole_end_of_one_name() {
        let files = [
            "README.md",
            "m-BF16.gguf",
            "m-f16.gguf",
            "mmproj-m-F16.gguf",
            "m.Q4_K_M.gguf",
            "m-Q6_K-00001-of-00002.gguf",
            "m-Q6_K-00002-of-00002.gguf",
            "m-Q6_K.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "m-Q4_0.gguf",
            "old-m-Q4_0.gguf",
        ]
        .map(String::from);
        for (tag, file) in [("F16", 2), ("bf16", 1), ("q4_k_m", 4), ("Q6_K", 7), ("Q8_0", 9), ("m-Q4_0.gguf", 10)] {
            assert_eq!(choose(&files, tag), Ok(&*files[file]));
        }
        assert_eq!(choose(&files, "Q4_K"), Err("choose among BF16, Q4_0, Q4_K_M, Q6_K, Q8_0, f16".into()));
        assert!(choose(&files, "Q4_0").unwrap_err().ends_with("m-Q4_0.gguf, old-m-Q4_0.gguf"));
        assert!(choose(&files[..1], "Q4_0").unwrap_err().contains("no GGUF files"));
    }
}
