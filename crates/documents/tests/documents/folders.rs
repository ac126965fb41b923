use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rekindle_documents::{Contents, Extractor, ReadError, Unreadable, read_paths};

use crate::fixture;

fn save(path: PathBuf, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn read(paths: &[PathBuf]) -> Result<Contents, ReadError> {
    read_paths(paths, &Extractor::default(), &|_, _| ())
}

fn names(contents: &Contents) -> Vec<&str> {
    contents.files.iter().map(|extracted| extracted.file.name.as_str()).collect()
}

#[test]
fn a_folder_lists_what_it_skips_and_the_rest_is_read() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let at = |name: &str| folder.path().join(name);
    for name in ["notes.md", "sub/more.txt", ".env", ".git/config", "~$lease.docx", "build/log.txt", "sub/a.tmp"] {
        save(at(name), "Some text.");
    }
    save(at(".gitignore"), "build/\n*.tmp\n!.env\n");
    save(at("photo.jpg"), b"\xFF\xD8\xFF\xE0\0\x10JFIF");
    for name in ["handbook.docx", "scanned.pdf", "encrypted.pdf"] {
        save(at(name), fixture(name));
    }
    save(outside.path().join("key"), "Private.");
    symlink(folder.path(), at("sub/loop")).unwrap();
    symlink(outside.path().join("key"), at("key")).unwrap();
    let _socket = UnixListener::bind(at("socket")).unwrap();

    let contents = read(&[folder.path().into()]).unwrap();
    assert_eq!(names(&contents), ["handbook.docx", "notes.md", "sub/more.txt"]);
    assert_eq!(Path::new(&contents.files[2].file.path), at("sub/more.txt"));
    let expected = [
        (".env", Unreadable::Hidden),
        (".git", Unreadable::Hidden),
        (".gitignore", Unreadable::Hidden),
        ("build", Unreadable::Ignored),
        ("encrypted.pdf", Unreadable::Encrypted),
        ("key", Unreadable::Link),
        ("photo.jpg", Unreadable::Binary),
        ("scanned.pdf", Unreadable::Scanned),
        ("socket", Unreadable::Special),
        ("sub/a.tmp", Unreadable::Ignored),
        ("sub/loop", Unreadable::Link),
        ("~$lease.docx", Unreadable::Hidden),
    ];
    let skipped = Vec::from_iter(contents.skipped.into_iter().map(|skipped| (skipped.path, skipped.cause)));
    assert_eq!(skipped, expected.map(|(name, cause)| (at(name), cause)));

    assert_eq!(names(&read(&[at(".env"), at("key"), at("build")]).unwrap()), [".env", "key", "log.txt"]);
    let error = read(&[folder.path().into(), at("scanned.pdf")]).unwrap_err();
    assert!(error.to_string().contains("scanned.pdf is scanned"), "{error}");
}

#[test]
fn a_file_is_read_once_and_no_two_have_one_name() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    for name in ["2025/report.txt", "2026/report.txt", "2026/plan.txt"] {
        save(at(name), name);
    }
    let contents = read(&[at("2025"), at("2026"), at("2026/../2026/plan.txt")]).unwrap();
    assert_eq!(names(&contents), ["2025/report.txt", "plan.txt", "2026/report.txt"]);
}

#[test]
fn an_ignore_file_above_a_folder_applies_only_within_a_repository() {
    let above = tempfile::tempdir().unwrap();
    let at = |name: &str| above.path().join(name);
    save(at(".gitignore"), "*.key");
    save(at("notes/a.key"), "Some text.");
    assert_eq!(names(&read(&[at("notes")]).unwrap()), ["a.key"]);
    fs::create_dir(at(".git")).unwrap();
    assert!(read(&[at("notes")]).unwrap().files.is_empty());
}
