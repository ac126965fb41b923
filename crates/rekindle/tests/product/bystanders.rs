//! One request's copies of KV and grammar masks hold up no other stream, and change no bit whenever they end.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rekindle_engine::{Device, Drafting, Engine, Request, SequenceKv};
use rekindle_executor::{Export, Import, KvTransfer, PreparedPrefix};
use rekindle_kernels::{Error, PackedKv, Result};
use rekindle_models::Checkpoint;

use crate::support::{bits, complete, engine, fixture, on, request, tokens};

/// With full attention, with windows, and with recurrent layers and a multi-token head.
const MODELS: [&str; 3] = ["qwen3", "families/gemma3_text", "families/qwen3_5"];
/// Only keeps a stalled engine from hanging the test.
const PATIENCE: Duration = Duration::from_secs(120);

/// Each copy says that it has begun, and then blocks until it is told how to end.
struct Gated {
    inner: Arc<dyn KvTransfer>,
    begun: flume::Sender<flume::Sender<Result<()>>>,
}

impl Gated {
    fn pass(&self) -> Result<()> {
        let (gate, opened) = flume::bounded(1);
        self.begun.send(gate).unwrap();
        opened.recv_timeout(PATIENCE).expect("the other stream has stalled")
    }
}

impl KvTransfer for Gated {
    fn import(&self, import: &Import) -> Result<()> {
        self.pass().and_then(|()| self.inner.import(import))
    }

    fn export(&self, export: &Export) -> Result<SequenceKv> {
        self.pass().and_then(|()| self.inner.export(export))
    }

    fn prepare_packed(&self, kv: &PackedKv) -> Result<PreparedPrefix> {
        self.pass().and_then(|()| self.inner.prepare_packed(kv))
    }
}

struct GatedEngine {
    engine: Engine,
    begun: flume::Receiver<flume::Sender<Result<()>>>,
}

impl GatedEngine {
    fn new(model: &str) -> Self {
        let (checkpoint, options) = (Checkpoint::open(&fixture(model), None).unwrap(), on(Device::Cpu));
        let (mut loaded, (sender, begun)) =
            (rekindle_executor::load(&checkpoint, &options).unwrap(), flume::unbounded());
        loaded.transfer = Arc::new(Gated { inner: loaded.transfer, begun: sender });
        Self { engine: Engine::with_executor(&checkpoint, loaded, &options).unwrap(), begun }
    }

    /// Runs `work`, whose one copy ends with `outcome`, but only after a whole reply of another request.
    fn beside_a_reply<T: Send>(&self, outcome: Result<()>, work: impl FnOnce(&Engine) -> T + Send) -> T {
        thread::scope(|scope| {
            let working = scope.spawn(|| work(&self.engine));
            let gate = self.begun.recv_timeout(PATIENCE).unwrap();
            assert_eq!(complete(&self.engine, &request(tokens(9, 100), 80, 1)).tokens.len(), 80);
            assert!(!working.is_finished());
            gate.send(outcome).unwrap();
            working.join().unwrap()
        })
    }
}

fn export(engine: &Engine, document: &[u32]) -> rekindle_engine::Result<SequenceKv> {
    Ok(engine.export_kv(document.to_vec(), None)?.wait(|_| ControlFlow::Continue(()))?.unwrap())
}

fn importing(engine: &Engine, document: &[u32], kv: SequenceKv) -> Request {
    Request { prefix: Some(engine.dense_prefix([1; 32], document.to_vec(), kv)), ..request(tokens(2, 10), 20, 1) }
}

#[test]
fn a_reply_ends_while_an_export_or_an_import_blocks() {
    for model in MODELS {
        let (gated, document) = (GatedEngine::new(model), tokens(1, 300));
        let kv = gated.beside_a_reply(Ok(()), |engine| export(engine, &document).unwrap());
        let imported = gated.beside_a_reply(Ok(()), |engine| complete(engine, &importing(engine, &document, kv)));
        assert_eq!(gated.engine.stats().imported_tokens, 300, "{model}");

        let whole = request([document, tokens(2, 10)].concat(), 20, 1);
        assert_eq!(bits(&imported), bits(&complete(&engine(&fixture(model), &on(Device::Cpu)), &whole)), "{model}");
    }
}

#[test]
fn a_reply_ends_while_a_packed_prefix_is_prepared() {
    let gated = GatedEngine::new("qwen3");
    let shape = gated.engine.model().spec.kv_groups()[0].shape;
    let lengths = vec![5; shape.layers * shape.kv_heads];
    let values = vec![0.5; lengths.iter().sum::<usize>() * shape.head_dim];
    let kv = PackedKv { lengths, keys: values.clone(), values };
    let prefix = gated.beside_a_reply(Ok(()), |engine| engine.packed_prefix([1; 32], Vec::new(), (50, kv), None));
    let reply = complete(&gated.engine, &Request { prefix: Some(prefix.unwrap()), ..request(tokens(2, 10), 20, 1) });
    assert_eq!(reply.finish.prompt_tokens, 60);
}

#[test]
fn a_copy_that_fails_ends_its_own_request_alone() {
    let (gated, document) = (GatedEngine::new("qwen3"), tokens(1, 300));
    let fault = || Err(Error::Device("the copy was lost".into()));
    let kv = export(&engine(&fixture("qwen3"), &on(Device::Cpu)), &document).unwrap();
    let errors = [
        gated.beside_a_reply(fault(), |engine| export(engine, &document).unwrap_err()),
        gated.beside_a_reply(fault(), |engine| {
            engine.submit(importing(engine, &document, kv)).unwrap().wait().unwrap_err()
        }),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("the copy was lost")), "{errors:?}");
    assert!(gated.engine.is_running() && gated.engine.stats().pages.held == 0);
}

/// The grammar is so ambiguous that its masks take milliseconds, which is longer than these models' steps. Alone, a step
/// waits for them. Beside another request they are late, and rows are rolled back in real pages and states.
#[test]
fn a_slow_grammar_gives_the_same_bits_beside_another_request() {
    let cases = MODELS.into_iter().flat_map(|model| [(model, Drafting::Off), (model, Drafting::AllSuffix)]);
    for (model, drafting) in cases.chain([(MODELS[2], Drafting::AllModel)]) {
        let engine = engine(&fixture(model), &on(Device::Cpu));
        let source = "start: text \"\\n\"\ntext: /[a-z ]/ | text text".to_owned();
        let grammar = engine.model().lark_grammar(source).unwrap().after_prefill(&[], &"a".repeat(80)).unwrap();
        let constrained = Request { grammar: Some(grammar.unwrap()), drafting, ..request(tokens(1, 100), 8, 0) };
        let alone = complete(&engine, &constrained);
        assert_eq!(alone.tokens.len(), 8, "{model}: the reply ends too early to meet several masks");
        assert!(engine.reset_cache().unwrap());

        // Nobody reads it, so it pauses before its end and stays.
        let _other = engine.submit(Request { max_unread: Some(100), ..request(tokens(2, 10), 200, 1) }).unwrap();
        // On a busy machine, a step can be as slow as its masks.
        let was_late = (0..50).any(|_| {
            let before = engine.stats().late_masks;
            assert_eq!(bits(&complete(&engine, &constrained)), bits(&alone), "{model}, {drafting:?}");
            engine.stats().late_masks > before
        });
        assert!(was_late, "{model}, {drafting:?}: no row was rolled back");
    }
}
