//! KV that comes back from the host and the disk gives a cold run's bits, and whatever is wrong with it is a miss.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rekindle_engine::{Device, Drafting, Hits, Options, Owner, Prefix, Request, TierOptions};
use rekindle_kernels::Format;
use rekindle_kernels::cpu::Isa;
use serde_json::Value;

use crate::support::{
    Desk, Outcome, bits, complete, copy_of, document, edit_tensor, engine, fixture, on, request, said, tokens,
};

fn with_disk(directory: &Path, options: Options) -> Options {
    Options { tiers: TierOptions { directory: Some(directory.into()), always_load: true, ..options.tiers }, ..options }
}

pub fn assert_tiers_are_exact(model: &str, options: Options) {
    let (model, directory) = (fixture(model), tempfile::tempdir().unwrap());
    let requests: Vec<Request> =
        (0..).zip([1, 64, 65, 200, 1100]).map(|(n, length)| request(tokens(n, length), 9, n)).collect();
    let reusable = requests.iter().map(|request| request.prompt.len() - 1).sum();
    let all_at_once = |engine: &rekindle_engine::Engine| -> Vec<Vec<u32>> {
        engine.submit_all(requests.clone()).unwrap().into_iter().map(|stream| bits(&stream.wait().unwrap())).collect()
    };
    let cold = all_at_once(&engine(&model, &options));

    let mut options = with_disk(directory.path(), options);
    options.tiers.host_bytes = Some(64 << 20);
    let first = engine(&model, &options);
    assert!(all_at_once(&first) == cold && first.reset_cache().unwrap());
    assert!(all_at_once(&first) == cold, "from the host");
    assert_eq!(first.stats().cached_tokens, Hits { host: reusable, ..Hits::default() });
    drop(first);

    let restarted = engine(&model, &options);
    assert!(all_at_once(&restarted) == cold, "from the disk");
    assert!(restarted.reset_all_tiers().unwrap() && all_at_once(&restarted) == cold);
    assert_eq!(restarted.stats().cached_tokens, Hits { disk: reusable, ..Hits::default() });

    // Loads, saves, evictions and preemptions all at once.
    let cache_bytes = Some(restarted.model().placement.layout.bytes_for(19));
    let cramped = engine(&model, &Options { cache_bytes, ..options });
    (0..4).for_each(|_| assert!(all_at_once(&cramped) == cold, "under pressure"));
}

#[test]
fn every_tier_gives_the_bits_of_a_cold_run() {
    for isa in Isa::supported() {
        for format in [Format::Bf16, Format::F32] {
            assert_tiers_are_exact("llama", Options { isa: Some(isa), format: Some(format), ..on(Device::Cpu) });
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn so_does_every_tier_under_a_gpu_which_shares_no_entry_with_the_cpu() {
    for format in [Format::Bf16, Format::F32] {
        assert_tiers_are_exact("llama", Options { format: Some(format), ..on(Device::Cuda(0)) });
    }
    let (directory, request) = (tempfile::tempdir().unwrap(), request(tokens(0, 200), 1, 0));
    let reused = |device| complete(&engine(&fixture("llama"), &with_disk(directory.path(), on(device))), &request);
    assert_eq!(
        [Device::Cpu, Device::Cuda(0), Device::Cuda(0)].map(|device| reused(device).finish.cached_tokens),
        [0, 0, 199]
    );
}

#[test]
fn entries_serve_only_the_weights_config_format_kernels_and_salt_that_made_them() {
    let (model, directory) = (copy_of("qwen3"), tempfile::tempdir().unwrap());
    let request = request(tokens(0, 200), 1, 0);
    let reused = |model: &Path, options: Options, request: &Request| {
        complete(&engine(model.to_str().unwrap(), &with_disk(directory.path(), options)), request).finish.cached_tokens
    };
    let plain = || reused(model.path(), on(Device::Cpu), &request);
    assert_eq!([plain(), plain(), reused(copy_of("qwen3").path(), on(Device::Cpu), &request)], [0, 199, 199]);

    let salted = Request { cache_salt: Some("tenant".into()), ..request.clone() };
    assert_eq!([(); 2].map(|()| reused(model.path(), on(Device::Cpu), &salted)), [0, 199]);
    // Their pages have the same size as bf16's, so only the key tells them apart. In f16, AVX-512 BF16 is AVX-512.
    for isa in Isa::supported().into_iter().filter(|&isa| isa != Isa::Avx512Bf16) {
        assert_eq!(
            reused(model.path(), Options { isa: Some(isa), format: Some(Format::F16), ..on(Device::Cpu) }, &request),
            0
        );
    }

    edit_tensor(model.path(), "model.layers.0.mlp.up_proj.weight", |weights| weights[0] ^= 1);
    assert_eq!([plain(), plain()], [0, 199]);
    let config = model.path().join("config.json");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("1000000.0", "999999.0")).unwrap();
    assert_eq!([plain(), plain()], [0, 199]);
}

pub fn entries(desk: &Desk) -> Vec<PathBuf> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(|file| file.unwrap().path());
    let files = list(desk.path("cache/kv")).flat_map(|path| list(path.clone()).chain([path]));
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rkv")).collect()
}

fn desk_with_cold_reply(lines: usize) -> (Desk, Value) {
    let desk = Desk::new();
    desk.save("document.txt", document(lines));
    let cold = desk.ask(&["--cache-disk=0"]);
    assert!(!desk.path("cache").exists());
    (desk, cold)
}

/// Asks again, expects the cold reply, and returns how many prompt tokens were read besides the last.
#[track_caller]
fn tokens_read(desk: &Desk, cold: &Value, more: &[&str]) -> u64 {
    let reply = desk.ask(more);
    assert_eq!(said(&reply), said(cold));
    reply["prompt_tokens"].as_u64().unwrap() - reply["cached_tokens"].as_u64().unwrap() - 1
}

#[test]
fn a_new_process_skips_the_prefill_with_no_flag() {
    let (desk, cold) = desk_with_cold_reply(20);
    let ask = || Outcome::of(desk.asking(&[]).env_remove("REKINDLE_CACHE_DIR"), "").objects().remove(0);
    let (first, second) = (ask(), ask());
    assert_eq!([said(&first), said(&second)], [said(&cold); 2]);
    assert_eq!([&first["cached_tokens"], &second["cached_tokens"]], [0, cold["prompt_tokens"].as_u64().unwrap() - 1]);
}

#[test]
fn cut_flipped_and_deleted_entries_are_read_again_and_repaired() {
    let (desk, cold) = desk_with_cold_reply(20);
    tokens_read(&desk, &cold, &[]);
    type Damage = fn(&Path, Vec<u8>) -> std::io::Result<()>;
    let damages: [Damage; 3] = [
        |path, bytes| fs::write(path, &bytes[..bytes.len() / 2]),
        |path, mut bytes| {
            bytes[99] ^= 0x10;
            fs::write(path, bytes)
        },
        |path, _| fs::remove_file(path),
    ];
    for damage in damages {
        entries(&desk).iter().for_each(|path| damage(path, fs::read(path).unwrap()).unwrap());
        assert!(tokens_read(&desk, &cold, &[]) > 0);
        assert_eq!(tokens_read(&desk, &cold, &[]), 0);
    }
}

#[test]
fn a_process_that_is_killed_while_it_writes_leaves_a_cache_that_works() {
    let (desk, cold) = desk_with_cold_reply(120);
    for written in [1, 4, 9, 16, 25, 36] {
        assert_eq!(desk.run(&["cache", "clear"]).status, 0);
        let (mut writer, start) = (desk.command(&["ask", "document.txt"]).spawn().unwrap(), Instant::now());
        while entries(&desk).len() < written && start.elapsed() < Duration::from_secs(60) {}
        writer.kill().unwrap();
        writer.wait().unwrap();
        assert!(tokens_read(&desk, &cold, &[]) < cold["prompt_tokens"].as_u64().unwrap() - 1);
        assert_eq!(tokens_read(&desk, &cold, &[]), 0);
    }
}

#[test]
fn processes_share_a_folder_at_the_same_time_within_its_budget() {
    let (desk, cold) = desk_with_cold_reply(60);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| tokens_read(&desk, &cold, &["--cache-disk=1MiB"]))))
    });
    let info = desk.run(&["cache", "info", "--json"]).objects().remove(0);
    assert_eq!(info["entries"], entries(&desk).len());
    assert!((1 << 19..=1 << 20).contains(&info["bytes"].as_u64().unwrap()), "{info}");
    // The document is larger than the budget, and a process that reads it undisturbed keeps its start.
    tokens_read(&desk, &cold, &["--cache-disk=1MiB"]);
    assert!(tokens_read(&desk, &cold, &["--cache-disk=1MiB"]) + 10 * 64 < cold["prompt_tokens"].as_u64().unwrap());
}

#[test]
fn a_cache_that_cannot_be_written_warns_once_and_still_serves_what_it_has() {
    let (desk, cold) = desk_with_cold_reply(20);
    tokens_read(&desk, &cold, &[]);
    // Unlike permissions, this stops root too.
    fs::remove_file(desk.path("cache/kv/rekindle.ledger")).unwrap();
    fs::create_dir(desk.path("cache/kv/rekindle.ledger")).unwrap();
    assert_eq!(tokens_read(&desk, &cold, &[]), 0);

    let outcome = Outcome::of(&mut desk.asking(&["--cache-dir", "document.txt/cache"]), "");
    assert_eq!(said(&outcome.objects()[0]), said(&cold));
    assert_eq!(outcome.stderr.matches("disk cache").count(), 1, "{}", outcome.stderr);
}

#[test]
fn clearing_removes_the_entries_and_nothing_else() {
    let (desk, cold) = desk_with_cold_reply(20);
    let all = tokens_read(&desk, &cold, &[]);
    ["cache/mine.txt", "cache/kv/mine.rkv"].iter().for_each(|name| desk.save(name, "mine"));
    let before = entries(&desk).len();
    assert_eq!(desk.run(&["cache", "clear", "--json"]).objects()[0]["entries"], before - 1);
    assert!(desk.path("cache/mine.txt").exists() && entries(&desk) == [desk.path("cache/kv/mine.rkv")]);
    assert_eq!(tokens_read(&desk, &cold, &[]), all);
}

#[test]
fn a_document_stays_cached_when_the_date_changes() {
    let (desk, model) = (Desk::new(), copy_of("qwen3"));
    let dated = "{{ date_string | default(strftime_now('%d %b %Y')) }}{{ messages[0].content }}<|im_end|>";
    std::fs::write(model.path().join("chat_template.jinja"), dated).unwrap();
    desk.save("document.txt", document(20));
    let [_, later] = ["AAA+12", "BBB-13"].map(|zone| {
        Outcome::of(desk.asking(&["-m", model.path().to_str().unwrap()]).env("TZ", zone), "").objects().remove(0)
    });
    assert_eq!(later["cached_tokens"].as_u64().unwrap() + 1, later["prompt_tokens"]);
}

#[test]
fn a_budget_needs_a_unit() {
    Desk::new().run(&["cache", "info", "--cache-disk", "16"]).assert_refused(2, &["16GiB"]);
}

#[test]
fn hits_on_the_device_touch_no_file_and_still_keep_their_pages_on_the_disk() {
    let (desk, prompts) = (Desk::new(), [0, 1, 2].map(|seed| request(tokens(seed, 10 * 64), 1, 0)));
    let times = || BTreeSet::from_iter(entries(&desk).iter().map(|path| path.metadata().unwrap().modified().unwrap()));
    let mut options = with_disk(&desk.path("cache"), on(Device::Cpu));
    // Space for two and a half prompts: a page is 64 KiB and a block for its seal, and an index entry is a block.
    options.tiers.disk_bytes = Some(25 * (72 << 10));
    let first = engine(&fixture("qwen3"), &options);
    prompts[..2].iter().for_each(|request| drop(complete(&first, request)));
    first.flush().unwrap();
    let written = times();
    (0..20).for_each(|_| assert_eq!(complete(&first, &prompts[0]).finish.cached_tokens, 639));
    first.flush().unwrap();
    assert!(times() == written, "a hit on the device wrote to the disk");

    complete(&first, &prompts[2]);
    drop(first);
    options.tiers.disk_bytes = None;
    let restarted = engine(&fixture("qwen3"), &options);
    let [used, unused, last] = prompts.map(|request| complete(&restarted, &request).finish.cached_tokens);
    assert!((used, last) == (639, 639) && unused < 6 * 64, "{used}, {unused} and {last} tokens were left");
}

#[test]
fn a_process_that_ends_tells_the_others_which_entries_it_used() {
    let (desk, cold) = desk_with_cold_reply(20);
    let median_use = || {
        let files = entries(&desk).into_iter().map(|path| path.metadata().unwrap());
        let mut times = Vec::from_iter(files.map(|file| file.modified().unwrap()));
        times.sort_unstable();
        times[times.len() / 2]
    };
    tokens_read(&desk, &cold, &[]);
    let between = SystemTime::now();
    assert!(median_use() < between);
    assert_eq!(tokens_read(&desk, &cold, &[]), 0);
    assert!(median_use() > between);
}

#[test]
fn erasing_an_owner_forgets_the_replies_that_drafts_come_from() {
    let engine = engine(&fixture("qwen3"), &on(Device::Cpu));
    let steps = |owner: Option<&Owner>| {
        let (before, prefix) = (engine.stats().steps, owner.map(|own| Prefix::empty().owned_by(own.clone().into())));
        complete(&engine, &Request { prefix, drafting: Drafting::AllSuffix, ..request(tokens(1, 30), 60, 1) });
        engine.stats().steps - before
    };
    let owner = Owner::new("context");
    let (unseen, seen) = (steps(Some(&owner)), steps(Some(&owner)));
    assert!(seen < unseen / 4, "{seen} of {unseen} steps");
    engine.erase(&owner, None).unwrap().unwrap();
    assert_eq!([Some(&owner), Some(&Owner::new("context")), None].map(steps), [unseen; 3]);
}
