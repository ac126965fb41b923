//! Page accounting and prefix reuse, under any order of events.

use proptest::prelude::*;
use rekindle_cache::{Key, Lookup, TierStores, Usage};
use rekindle_kernels::PAGE_TOKENS;

use crate::simulation::{PAGE_BYTES, Simulation};

#[derive(Debug, Clone)]
pub enum Action {
    Open { salt: bool, tokens: Vec<u32> },
    Compute(prop::sample::Index, usize),
    Append(prop::sample::Index, u32),
    Draft(prop::sample::Index, usize),
    Close(prop::sample::Index),
}

/// Texts that are zeros but for a few places, so that they share prefixes of every length.
pub fn actions(longest: usize) -> impl Strategy<Value = Vec<Action>> {
    let lengths = prop_oneof![1..longest, 63..67usize, 127..131usize];
    let tokens = (lengths, prop::collection::vec(0..longest, 0..3))
        .prop_map(|(length, ones)| (0..length).map(|slot| u32::from(ones.contains(&slot))).collect());
    let action = prop_oneof![
        2 => (prop::bool::weighted(0.1), tokens).prop_map(|(salt, tokens)| Action::Open { salt, tokens }),
        5 => (any::<prop::sample::Index>(), 1..200usize).prop_map(|(index, count)| Action::Compute(index, count)),
        2 => (any::<prop::sample::Index>(), 0..2u32).prop_map(|(index, token)| Action::Append(index, token)),
        1 => (any::<prop::sample::Index>(), 1..100usize).prop_map(|(index, count)| Action::Draft(index, count)),
        2 => any::<prop::sample::Index>().prop_map(Action::Close),
    ];
    prop::collection::vec(action, 1..80)
}

/// Plays `actions`, and hands `opened` each new sequence's reuse beside the best that was ever computed.
pub fn play(mut simulation: Simulation, actions: Vec<Action>, opened: impl Fn(usize, usize)) {
    let pages = simulation.layout.longest_sequence().min(40);
    let mut closed: Vec<(Key, Vec<u32>)> = Vec::new();
    for action in actions {
        let count = simulation.open.len();
        match action {
            Action::Open { salt, tokens } => {
                let root = Key::root("test").with("salt", &[salt.into()]);
                let open = simulation.open.iter().map(|s| (s.root, &s.tokens[..s.pages.computed()]));
                let known = open.chain(closed.iter().map(|s| (s.0, &s.1[..]))).filter(|known| known.0 == root);
                let shared = |(_, known): (Key, &[u32])| known.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
                let best = known.map(shared).max().unwrap_or(0).min(tokens.len() - 1);
                let before = simulation.cache.usage();
                match simulation.open(root, &tokens) {
                    Some(reused) => opened(reused, best),
                    None => assert_eq!(simulation.cache.usage().held, before.held),
                }
            }
            _ if count == 0 => {}
            Action::Compute(index, tokens) => simulation.compute(index.index(count), tokens),
            Action::Append(index, token) => simulation.append(index.index(count), token),
            Action::Draft(index, tokens) => simulation.reject_draft(index.index(count), tokens),
            Action::Close(index) => closed.push(simulation.close(index.index(count))),
        }
        simulation.check();
    }
    while !simulation.open.is_empty() {
        assert!(!simulation.cache.clear(false));
        simulation.close(0);
    }
    simulation.check();
    if pages > 0 {
        assert_eq!(simulation.run(&vec![7; pages * PAGE_TOKENS]), 0, "the longest sequence must run");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn under_pressure_every_sequence_keeps_its_own_kv_and_no_page_leaks(pages in 1..14usize, actions in actions(260)) {
        play(Simulation::new(pages), actions, |reused, best| assert!(reused <= best));
    }

    #[test]
    fn the_same_holds_over_a_host_tier(pages in 1..14usize, host_pages in 1..30usize, actions in actions(260)) {
        let storage = TierStores { host_bytes: host_pages * PAGE_BYTES, ..TierStores::default() };
        play(Simulation::with_tiers(pages, storage), actions, |reused, best| assert!(reused <= best));
    }

    #[test]
    fn without_pressure_reuse_is_exact_to_the_token(actions in actions(260)) {
        play(Simulation::new(400), actions, |reused, best| assert_eq!(reused, best));
    }
}

#[test]
fn the_least_recently_used_text_loses_its_end_first() {
    let mut simulation = Simulation::new(6);
    let [old, recent, new] = [1, 2, 3].map(|token| vec![token; 3 * PAGE_TOKENS]);
    simulation.run(&old);
    simulation.run(&recent);
    simulation.run(&new[..PAGE_TOKENS]);
    let cached = |tokens: &[u32]| {
        simulation.cache.resumable(&Lookup { reusable: tokens.len(), ..Lookup::new(Key::root("test"), tokens) })
    };
    assert_eq!([cached(&old), cached(&recent)], [2 * PAGE_TOKENS, 3 * PAGE_TOKENS]);
}

#[test]
fn a_growing_or_repeated_conversation_leaves_no_stale_pages() {
    let mut simulation = Simulation::new(20);
    let tokens: Vec<u32> = (0..200).collect();
    let reused = [10, 30, 70, 200, 200, 100].map(|length| simulation.run(&tokens[..length]));
    assert_eq!(reused, [0, 10, 30, 70, 199, 99]);
    assert_eq!(simulation.cache.usage(), Usage { total: 20, held: 0, idle: 4 });
    assert!(simulation.cache.clear(false));
    assert_eq!(simulation.run(&tokens), 0);
}

#[test]
fn a_full_pool_still_reuses_a_partly_matching_page() {
    let mut simulation = Simulation::new(2);
    let mut tokens = vec![1; 100];
    simulation.run(&tokens);
    tokens[90] = 2;
    assert_eq!(simulation.run(&tokens), 90);
}
