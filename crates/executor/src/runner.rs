//! A decoder on one back end: its memory budget, and its step.

use std::sync::Arc;

use bytesize::ByteSize;
use rekindle_cache::Key;
use rekindle_kernels::Error::OutOfMemory;
use rekindle_kernels::run::{Gained, MAX_STEPS};
use rekindle_kernels::sampling::Pick;
use rekindle_kernels::{Backend, Batch, Ceilings, DenseKvIo, KvGroup, Limits, PackedKv};
use rekindle_models::{Checkpoint, Decoder, Drafted, DrafterCheckpoint, Storage};

use crate::drafting::LoadedDrafter;
use crate::{Block, Capacity, Copies, Device, Draft, Error, Executor, Loaded, Options, Placement, Run, Step, tiers};

/// The defaults that suit one kind of device. See [`Capacity`] for the sizes.
pub(crate) struct Tuning {
    pub sequences: usize,
    pub chunk: usize,
    pub mixed_chunk: usize,
    pub steps: usize,
    pub free_rows: usize,
    /// The part of the memory left after loading that the KV cache may take.
    pub cache_share: f64,
}

pub(crate) struct Runner<B: Backend> {
    loaded: B::Batch,
    dense: DenseKvIo,
    pages: B::Pages,
    decoder: Decoder<B>,
    /// With its pages.
    drafting: Option<(LoadedDrafter<B>, B::Pages)>,
    backend: B,
    placement: Placement,
}

impl<B: Backend> Runner<B> {
    pub fn load(
        mut backend: B,
        device: Device,
        tuning: Tuning,
        checkpoint: &Checkpoint,
        options: &Options,
    ) -> Result<Loaded, Error> {
        let config = checkpoint.spec();
        let format = backend.format();
        let (Storage { name: stored, bytes: weights, .. }, free) = (checkpoint.storage(format), backend.free_memory()?);
        let drafter = match &options.draft {
            Draft::Model(name) => Some(checkpoint.drafter(name)?),
            Draft::Off | Draft::Suffix => None,
        };
        let weights = weights + drafter.as_ref().map_or(0, |drafter| drafter.config().parameters() * format.size());
        let too_large = |besides: &str| {
            let (name, weights, free) = (checkpoint.name(), size(weights), size(free));
            let other_device = if device == Device::Cpu { "" } else { ", or --device cpu" };
            Error::Memory(format!(
                "{name} needs {weights} in {stored}{besides}, and {free} is free on {device}; choose a smaller \
                 model{other_device}"
            ))
        };
        if weights > free {
            return Err(too_large(""));
        }

        let sequences = tuning.sequences;
        let chunk = options.chunk.map_or(tuning.chunk, Into::into).min(config.context_length);
        let limits = Limits { rows: chunk + sequences, outputs: sequences, context: config.context_length };
        let placed = Decoder::load(&mut backend, checkpoint, limits).and_then(|decoder| {
            let drafting =
                drafter.as_ref().map(|drafter| LoadedDrafter::load(&mut backend, drafter, limits)).transpose()?;
            Ok((decoder, drafting, backend.batch(limits, &[KvGroup::full(config.kv_groups()[0].shape)])?))
        });
        let (decoder, drafting, loaded) = placed.map_err(|error| match error {
            rekindle_models::Error::Backend(OutOfMemory { .. }) => too_large(" plus room for a step"),
            other => other.into(),
        })?;

        let shapes = drafting.iter().map(|drafting| drafting.shape).chain([config.kv_groups()[0].shape]);
        let page_bytes = shapes.map(|shape| backend.page_bytes(shape)).sum();
        let pages = page_count(options.cache_bytes, tuning.cache_share, backend.free_memory()?, page_bytes)?;
        let capacity = Capacity {
            pages,
            sequences,
            chunk,
            mixed_chunk: tuning.mixed_chunk.min(chunk),
            steps: options.steps.map_or(tuning.steps, Into::into).min(MAX_STEPS),
            fixed_steps: options.steps.is_some(),
            free_rows: tuning.free_rows,
            drafter: drafting.as_ref().map(|drafting| drafting.capacity),
        };
        let placement = Placement { device, description: backend.describe(), format, page_bytes, capacity };
        let pages = backend.pages(config.kv_groups()[0].shape, pages)?;
        let root = Key::root("target").with("arithmetic", backend.arithmetic().as_bytes());
        let target = tiers::attach(&mut backend, &pages, &placement, &options.tiers, root, |memos| {
            checkpoint.fingerprint(memos)
        })?;
        let with_pages = |(drafting, drafter): (LoadedDrafter<B>, Arc<DrafterCheckpoint>)| {
            let (pages, root) = (backend.pages(drafting.shape, capacity.pages)?, target.root.with("group", b"drafter"));
            let group = tiers::attach(&mut backend, &pages, &placement, &options.tiers, root, |memos| {
                drafter.fingerprint(memos)
            })?;
            Ok::<_, Error>(((drafting, pages), group))
        };
        let (drafting, drafter) = drafting.zip(drafter).map(with_pages).transpose()?.unzip();
        let dense = DenseKvIo::new(&mut backend, &pages, config.kv_groups()[0].shape)?;
        Ok(Loaded {
            executor: Box::new(Self { loaded, dense, pages, decoder, drafting, backend, placement }),
            target,
            drafter,
        })
    }

    /// Computes the logits of `batch`, and stores its `features` for the drafter.
    fn forward(&mut self, batch: &Batch, features: &Batch) -> rekindle_kernels::Result<()> {
        let Self { backend, decoder, drafting, pages, loaded, .. } = self;
        let Some((drafting, drafter_pages)) = drafting else {
            return backend
                .run(batch, loaded, |backend, batch| decoder.forward(backend, batch, std::slice::from_mut(pages)));
        };
        backend.run(batch, loaded, |backend, batch| {
            decoder.forward_tapped(backend, batch, std::slice::from_mut(pages), |backend, depth, x| {
                drafting.drafter.tap(backend, depth, x)
            })
        })?;
        drafting.store_features(backend, features, drafter_pages)
    }
}

impl<B: Backend> Executor for Runner<B> {
    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn copy_pages(&mut self, copies: &Copies) -> rekindle_kernels::Result<()> {
        if copies.target.is_empty() && copies.drafter.is_empty() {
            return Ok(());
        }
        self.backend.copy_pages(&mut self.pages, &copies.target)?;
        if let Some((_, pages)) = &mut self.drafting {
            self.backend.copy_pages(pages, &copies.drafter)?;
        }
        self.backend.wait()
    }

    fn draft(&mut self, blocks: &[Block]) -> rekindle_kernels::Result<Vec<Vec<Drafted>>> {
        let (drafting, pages) = self.drafting.as_mut().expect("only a drafter's capacity allows blocks");
        drafting.draft(&mut self.backend, &self.decoder, pages, blocks)
    }

    fn step(&mut self, step: &Step, picks: &mut Vec<Pick>) -> rekindle_kernels::Result<()> {
        step.imports.iter().try_for_each(|import| self.dense.write(&import.kv, &import.pages))?;
        if step.batch.tokens.is_empty() {
            picks.clear();
            return Ok(());
        }
        self.forward(&step.batch, &step.features)?;
        let Self { backend, decoder, dense, .. } = self;
        backend.sample(decoder.logits(), &step.sampling, picks)?;
        crate::candidates::report(backend, decoder.logits(), &step.candidates, picks)?;
        crate::ranks::report(backend, decoder.logits(), &step.ranked, picks)?;
        for export in &step.exports {
            // KV that cannot be sent is no longer wanted.
            let _ = export.to.send(dense.read(&export.table, export.tokens)?);
        }
        Ok(())
    }

    fn run(&mut self, run: &Run) -> rekindle_kernels::Result<Vec<Vec<Gained>>> {
        let (lanes, chains) = (Vec::from_iter(run.members.iter().map(|member| member.lane)), run.chains());
        self.backend.start_run(&lanes, &run.sampling)?;
        for step in 0..run.steps {
            let batches = run.batches(step, self.drafting.as_ref().map_or(&[], |(drafting, _)| &drafting.block));
            if let Some((drafting, pages)) = self.drafting.as_mut().filter(|_| !chains.is_empty()) {
                drafting.queue_drafts(&mut self.backend, &self.decoder, pages, &batches.blocks, &chains)?;
            }
            self.forward(&batches.target, &batches.features)?;
            self.backend.queue_picks(self.decoder.logits())?;
        }
        self.backend.finish_run()
    }

    fn take_key_weights(&mut self) -> Vec<Vec<u64>> {
        self.decoder.take_key_weights()
    }

    fn add_packed(&mut self, kv: &PackedKv) -> rekindle_kernels::Result<u32> {
        self.backend.add_packed(&mut self.pages, kv)
    }

    fn remove_packed(&mut self, id: u32) -> rekindle_kernels::Result<()> {
        self.backend.remove_packed(&mut self.pages, id)
    }

    fn measure_ceilings(&mut self) -> rekindle_kernels::Result<Ceilings> {
        self.backend.measure_ceilings()
    }
}

fn page_count(asked: Option<usize>, share: f64, free: usize, page_bytes: usize) -> Result<usize, Error> {
    let budget = asked.unwrap_or((free as f64 * share) as usize);
    let (cache, left, page) = (size(budget), size(free), size(page_bytes));
    let problem = match asked {
        Some(_) if budget > free => {
            format!("a KV cache of {cache} exceeds the {left} left after loading; lower --cache-device")
        }
        Some(_) if budget < page_bytes => {
            format!("a KV cache of {cache} holds no page of {page}; raise --cache-device")
        }
        None if budget < page_bytes => {
            format!("the {left} left after loading holds no KV cache; choose a smaller model")
        }
        _ => return Ok(budget / page_bytes),
    };
    Err(Error::Memory(problem))
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::page_count;

    #[test]
    fn the_cache_fits_between_one_page_and_the_free_memory() {
        let pages = |asked, free| page_count(asked, 0.5, free, 100).map_err(|error| error.to_string());
        assert_eq!(pages(None, 1000), Ok(5));
        assert_eq!(pages(Some(999), 1000), Ok(9));
        assert!(pages(Some(1001), 1000).unwrap_err().contains("lower --cache-device"));
        assert!(pages(Some(99), 1000).unwrap_err().contains("raise --cache-device"));
        assert!(pages(None, 150).unwrap_err().contains("smaller model"));
    }
}
