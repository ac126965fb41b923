//! What the names of GGUF files say: which one a tag such as `Q4_K_M` means, and which belong together.

use std::collections::BTreeSet;

/// What llama.cpp takes when no tag is given, in its order.
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// In a file's name, these mark a projector, an importance matrix or a drafter that accompanies the model.
const SIDE_FILES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];
/// What separates the words of a name.
const SEPARATORS: [char; 3] = ['-', '.', '/'];

/// A model's file, or the first of its parts.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    file: &'a str,
    /// The name without its extension and its part's number.
    stem: &'a str,
}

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

/// The file among `files` that `tag` means, or the first part of it. The tag may be a whole name, or empty for the
/// default. The error says what there is instead.
pub fn choose<'a>(files: &'a [String], tag: &str) -> Result<&'a str, String> {
    let (all, tag) = (candidates(files), split(tag).map_or(tag, |(stem, _)| stem));
    if let Some(named) = all.iter().find(|candidate| candidate.stem.eq_ignore_ascii_case(tag)) {
        return Ok(named.file);
    }
    let mut models = without_side_files(all.clone());
    if !tag.is_empty() && !models.iter().any(|model| model.fits(tag)) {
        let is_new = |file: &Candidate| models.iter().all(|model| model.file != file.file);
        let marked = Vec::from_iter(all.into_iter().filter(|file| file.is_quantized_with_imatrix() && is_new(file)));
        models.extend(marked);
    }
    let Some(first) = models.iter().min_by_key(|model| model.file) else {
        return Err("it has no GGUF files of a model; name a repository that does, which often ends in -GGUF".into());
    };
    let matching = |matches: &dyn Fn(&Candidate) -> bool| {
        Vec::from_iter(models.iter().filter(|model| matches(model)).map(|model| model.file))
    };
    if tag.is_empty() {
        let default = DEFAULT_TAGS.iter().find_map(|tag| matching(&|model| model.contains(tag)).into_iter().min());
        return Ok(default.unwrap_or(first.file));
    }
    // `Q5_K_M` means `m-Q5_K_M.gguf` rather than `m-Q5_K_M-imat.gguf` where there are both.
    let at_the_end = matching(&|model| model.ends_with(tag));
    match &*if at_the_end.is_empty() { matching(&|model| model.contains(tag)) } else { at_the_end } {
        [file] => Ok(file),
        [] => {
            let tags = BTreeSet::from_iter(models.iter().map(Candidate::tag));
            Err(format!("choose among {}", Vec::from_iter(tags).join(", ")))
        }
        several => Err(format!("several match; put one of these after the colon: {}", several.join(", "))),
    }
}

fn candidates(files: &[String]) -> Vec<Candidate<'_>> {
    let mut files: Vec<_> = files.iter().filter_map(|file| Some((split(file)?, file.as_str()))).collect();
    // A whole file comes before a split one of the same name.
    files.sort_unstable();
    files.dedup_by_key(|((stem, _), _)| *stem);
    files.into_iter().map(|((stem, _), file)| Candidate { file, stem }).collect()
}

fn without_side_files(mut all: Vec<Candidate>) -> Vec<Candidate> {
    all.retain(|file| !file.stem.contains("mmproj") && !SIDE_FILES.iter().any(|mark| file.name().starts_with(mark)));
    let is_unmarked = |file: &Candidate| !SIDE_FILES.iter().any(|mark| file.name().contains(mark));
    // If every name has such a mark in its middle, the mark is part of the model's own name.
    if all.iter().any(is_unmarked) {
        all.retain(is_unmarked);
    }
    all
}

impl<'a> Candidate<'a> {
    /// The stem without its folder.
    fn name(&self) -> &'a str {
        self.stem.rsplit_once('/').map_or(self.stem, |(_, name)| name)
    }

    /// Whether it is named like `m-imatrix-Q4_K_M`. The matrix itself is `imatrix-m`, `m-Q8_0.imatrix`, or names no
    /// quantization. A drafter has a quantization too, so its mark always counts.
    fn is_quantized_with_imatrix(&self) -> bool {
        let (name, tag) = (self.name(), self.tag().to_ascii_uppercase());
        SIDE_FILES.iter().all(|&mark| name.contains(mark) == (mark == "imatrix"))
            && !name.starts_with("imatrix")
            && !name.ends_with(".imatrix")
            && ["Q", "IQ", "TQ"].iter().any(|start| tag.starts_with(start))
    }

    fn fits(&self, tag: &str) -> bool {
        self.ends_with(tag) || self.contains(tag)
    }

    fn ends_with(&self, tag: &str) -> bool {
        let stem = self.stem.to_ascii_lowercase();
        let before = stem.strip_suffix(&tag.to_ascii_lowercase());
        before.is_some_and(|before| before.ends_with(SEPARATORS) || before.ends_with('_'))
    }

    /// Whether the tag is one or more whole words of the stem, so that `F16` does not match `BF16`.
    fn contains(&self, tag: &str) -> bool {
        let words = |text: &str| format!("-{}-", text.to_ascii_lowercase().replace(SEPARATORS, "-"));
        words(self.stem).contains(&words(tag))
    }

    /// The word that names its quantization, or else the last word.
    fn tag(&self) -> &'a str {
        let is_quantization = |word: &&str| {
            let letters = word.find(|c: char| c.is_ascii_digit()).map(|digit| word[..digit].to_ascii_uppercase());
            matches!(letters.as_deref(), Some("Q" | "IQ" | "TQ" | "F" | "BF" | "FP" | "MXFP" | "NVFP"))
        };
        let words = || self.stem.rsplit(SEPARATORS);
        words().find(is_quantization).or(words().next()).unwrap_or(self.stem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_matches_whole_words_of_one_name() {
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

    #[test]
    fn a_tag_that_fits_no_plain_name_may_mean_a_model_quantized_with_an_imatrix() {
        let models = ["m-F16.gguf", "m-imatrix-Q4_K_M.gguf", "m-Q5_0-imatrix.gguf", "m-Q6_K.gguf"];
        let others = ["m-imatrix-Q6_K.gguf", "m-mtp-Q8_0.gguf", "m-Q8_0.imatrix.gguf", "m-BF16-imatrix.gguf"];
        let files = Vec::from_iter(models.into_iter().chain(others).chain(["imatrix-Q4_0.gguf"]).map(String::from));
        for (tag, file) in ["", "Q4_K_M", "Q5_0", "Q6_K"].into_iter().zip(models) {
            assert_eq!(choose(&files, tag), Ok(file));
        }
        for tag in ["Q8_0", "BF16", "Q4_0"] {
            assert_eq!(choose(&files, tag), Err("choose among F16, Q4_K_M, Q5_0, Q6_K".into()));
        }
    }
}
