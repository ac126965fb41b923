//! The CPU back end, on every instruction set that this processor has and in every format.

mod conformance;
mod inputs;
mod stored_bits;

use inputs::formats::tested;
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::sampling::{SampleBatch, SampleResult, SampleRow};
use rekindle_kernels::{
    AttentionLayer, AttentionOps, AttentionShape, Batch, DenseKv, DenseKvIo, DeviceOps, Error, Format, Gating,
    HeadNorms, KvFormat, KvGroup, KvStorage, Limits, LinearOps, Mask, Norm, PAGE_TOKENS, PackedKv, PackedPrefix,
    Rotary, RowOps, SamplingOps, Slots, Tensor,
};

/// Every kernel of this processor, each once.
fn kernels() -> impl Iterator<Item = (Isa, Format)> {
    let all =
        Isa::supported().into_iter().flat_map(|isa| tested(&Format::ALL).into_iter().map(move |format| (isa, format)));
    all.filter(|&(isa, format)| isa != Isa::Avx512Bf16 || format == Format::Bf16)
        .inspect(|(isa, format)| println!("{isa}, {format}"))
}

macro_rules! on_every_kernel {
    ($($module:ident::$check:ident,)+) => {$(
        #[test]
        fn $check() {
            for (isa, format) in kernels() {
                conformance::$module::$check(&mut Cpu::with_isa(isa, format, Some(2)).unwrap());
            }
        }
    )+};
}

conformance::with_every_check!(on_every_kernel);

/// What one layer gives for a long prefill, a short block and a decode step.
#[derive(PartialEq)]
struct Outcome {
    /// A hash of the rows and the pages. No function of the system's mathematics library enters it.
    bits: blake3::Hash,
    samples: Vec<SampleResult>,
}

fn run_layer(mut cpu: Cpu) -> Outcome {
    const WIDTH: usize = 144;
    const HIDDEN: usize = 1100;
    const ROWS: usize = 600;
    let shape = AttentionShape { layers: 1, query_heads: 6, kv_heads: 2, head_dim: 24 };
    let mut noise = blake3::Hasher::new().finalize_xof();
    let mut numbers = vec![0i32; 2 * HIDDEN * WIDTH];
    noise.fill(bytemuck::cast_slice_mut(&mut numbers));
    let values: Vec<f32> = numbers.iter().map(|&number| number as f32 / i32::MAX as f32 / 4.0).collect();
    let tensor = |skip: usize, rows: usize, columns| Tensor::from_f32(&values[skip..][..rows * columns], columns);
    let [table, to_qkv, output, down] = [(50, WIDTH), (shape.qkv_width(), WIDTH), (WIDTH, WIDTH), (WIDTH, HIDDEN)]
        .map(|(rows, columns)| cpu.matrix(&[tensor(rows, rows, columns)], Some(&values[..rows])).unwrap());
    let gated = cpu.gated_matrix(tensor(0, HIDDEN, WIDTH), tensor(HIDDEN * WIDTH, HIDDEN, WIDTH)).unwrap();
    let [norm, query, key] = [WIDTH, shape.head_dim, shape.head_dim]
        .map(|width| Norm { gain: values[..width].iter().map(|value| 1.0 + value).collect(), epsilon: 1e-5 });
    let norms = HeadNorms { query: Some(query), key: Some(key), value: None };
    let layer = AttentionLayer { norms, ..AttentionLayer::plain(0, shape.head_dim, Mask::CAUSAL) };
    let rotary = Rotary::plain(&mut cpu, &values[..shape.head_dim / 2]).unwrap();
    let [mut x, mut qkv, mut angles] = [WIDTH, shape.qkv_width(), shape.head_dim].map(|w| cpu.floats(ROWS, w).unwrap());
    let [mut operand, mut hidden] = [WIDTH, HIDDEN].map(|width| cpu.operand(ROWS, width).unwrap());
    let page_table: Vec<u32> = (0..10).collect();
    let mut pages = cpu.pages(shape, page_table.len()).unwrap();
    let [keys, kept] = [0, 1].map(|skip| values[skip..][..305 * shape.head_dim].to_vec());
    let id = cpu.add_packed(&mut pages, &PackedKv { lengths: vec![300, 5], keys, values: kept }).unwrap();
    let prefix = Some(PackedPrefix { id, positions: 1000 });
    let mut loaded =
        cpu.batch(Limits { rows: ROWS, outputs: 1, context: 10 * PAGE_TOKENS }, &[KvGroup::full(shape)]).unwrap();

    let (mut bits, mut samples, mut sampled) = (blake3::Hasher::new(), Vec::new(), Vec::new());
    for slots in [0..ROWS, ROWS..ROWS + 8, ROWS + 8..ROWS + 9] {
        let mut batch = Batch::default();
        let tokens: Vec<u32> = numbers[slots.clone()].iter().map(|number| number.unsigned_abs() % 50).collect();
        batch.push(&tokens, [Slots { first_slot: slots.start, table: &page_table, packed: prefix }]);
        cpu.run(&batch, &mut loaded, |cpu, batch| {
            cpu.embed(batch, &table, 1.0, &mut x)?;
            cpu.angles(batch, &rotary, &mut angles)?;
            cpu.rms_norm(&x, &norm, &mut operand)?;
            cpu.project(&operand, &to_qkv, &mut qkv)?;
            cpu.rotate_and_store(batch, &layer, &mut qkv, &angles, &mut pages)?;
            cpu.attend(batch, &layer, &qkv, &pages, &mut operand)?;
            cpu.project_add(&operand, &output, &mut x)?;
            cpu.rms_norm(&x, &norm, &mut operand)?;
            cpu.project_gated(&operand, &gated, Gating::Silu, &mut hidden)?;
            cpu.project_add(&hidden, &down, &mut x)
        })
        .unwrap();
        let rows =
            vec![SampleRow { temperature: 30.0, top_p: 0.9, logprobs: Some(2), ..SampleRow::default() }; slots.len()];
        cpu.sample(&x, &SampleBatch { rows, ..SampleBatch::default() }, &mut sampled).unwrap();
        samples.append(&mut sampled);
        bits.update(bytemuck::cast_slice(&cpu.read(&x, slots.len()).unwrap()));
    }
    let (io, mut bytes) = (cpu.page_io(&pages).unwrap(), vec![0; cpu.page_bytes(shape)]);
    for page in page_table {
        io.read(page, PAGE_TOKENS, &mut bytes).unwrap();
        bits.update(&bytes);
    }
    assert!(samples.iter().all(Result::is_ok), "a row is not finite");
    Outcome { bits: bits.finalize(), samples }
}

#[test]
fn the_arithmetic_version_rises_when_bits_change() {
    let hashes = |(isa, format)| {
        let mut cpu = Cpu::with_isa(isa, format, Some(2)).unwrap();
        let label = cpu.arithmetic();
        [
            (format!("{label}, row operations"), conformance::rows::row_bits(&mut cpu)),
            (format!("{label}, windows and sinks"), conformance::layers::layer_bits(&mut cpu)),
            (label, run_layer(cpu).bits),
        ]
    };
    let hashes: Vec<_> = kernels().flat_map(hashes).collect();
    stored_bits::assert_stored("crates/kernels/tests/cpu_bits.txt", include_str!("cpu_bits.txt"), &hashes);
}

/// Attention over q8 pages has the bits of ordinary attention, so only their bytes need a hash of their own.
#[test]
fn the_arithmetic_version_rises_when_q8_pages_change() {
    let shape = AttentionShape { layers: 1, query_heads: 2, kv_heads: 2, head_dim: 80 };
    let hash = |(isa, format): (Isa, Format)| {
        let mut cpu = Cpu::with_isa(isa, format, Some(1)).unwrap();
        cpu.set_kv_format(KvFormat::Q8).unwrap();
        let mut bytes = vec![0; PAGE_TOKENS * shape.token_bytes(format)];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        // Without the highest bit of its exponent, a number is finite in every format.
        bytes.chunks_mut(format.size()).for_each(|number| number[format.size() - 1] &= 0xBF);
        let values = bytes.split_off(bytes.len() / 2).into();
        let (kv, pages) =
            (DenseKv { format, tokens: PAGE_TOKENS, keys: bytes.into(), values }, cpu.pages(shape, 1).unwrap());
        DenseKvIo::new(&mut cpu, &pages, shape).unwrap().write(&kv, &[(0, 0)]).unwrap();
        let mut page = vec![0; cpu.page_bytes(shape)];
        cpu.page_io(&pages).unwrap().read(0, PAGE_TOKENS, &mut page).unwrap();
        // The layout is the same on every processor.
        let arithmetic = cpu.arithmetic();
        (format!("{}, {format}, a q8 page", arithmetic.split(", ").next().unwrap()), blake3::hash(&page))
    };
    let hashes = Vec::from_iter(kernels().map(hash));
    stored_bits::assert_stored("crates/kernels/tests/cpu_bits.txt", include_str!("cpu_bits.txt"), &hashes);
}

#[test]
fn the_thread_count_changes_no_bit() {
    for (isa, format) in kernels() {
        let with_threads = |threads| {
            let mut cpu = Cpu::with_isa(isa, format, Some(threads)).unwrap();
            (conformance::layers::layer_bits(&mut cpu), run_layer(cpu))
        };
        let expected = with_threads(1);
        for threads in [2, 3, 16] {
            assert!(with_threads(threads) == expected, "{threads} threads differ from one");
        }
    }
}

#[test]
fn shared_prefixes_change_no_bit_however_they_are_cut_into_tasks() {
    for threads in [1, 64] {
        let cpu = &mut Cpu::new(Format::Bf16, Some(threads)).unwrap();
        conformance::sharing::nested_and_partly_shared_prefixes_change_no_bit(cpu);
        conformance::sharing::shared_packed_prefixes_change_no_bit(cpu);
        conformance::sharing::prefixes_shared_within_a_window_change_no_bit(cpu);
    }
}

#[test]
fn impossible_thread_counts_are_refused() {
    for threads in [0, usize::MAX] {
        let message = Cpu::new(Format::Bf16, Some(threads)).err().unwrap().to_string();
        assert!(message.contains("ask for 1 to"), "{message}");
    }
}

#[test]
fn impossible_allocations_are_errors() {
    let mut cpu = Cpu::new(Format::Bf16, Some(1)).unwrap();
    let shape = AttentionShape { layers: 32, query_heads: 15, kv_heads: 5, head_dim: 64 };
    assert_eq!(cpu.page_bytes(shape), PAGE_TOKENS * shape.token_bytes(Format::Bf16));
    for count in [1 << 40, usize::MAX] {
        assert!(matches!(cpu.pages(shape, count), Err(Error::OutOfMemory { .. })));
        assert!(matches!(cpu.floats(count, 1 << 20), Err(Error::OutOfMemory { .. })));
        assert!(matches!(cpu.operand(count, 1 << 20), Err(Error::OutOfMemory { .. })));
    }
}
