//! A decoder on one back end: its memory budget, and its step.

use std::sync::Arc;

use bytesize::ByteSize;
use rekindle_cache::{GroupKind, GroupSpec, PageOp, SlabLayout};
use rekindle_kernels::Error::OutOfMemory;
use rekindle_kernels::multi_step::{AcceptedToken, MAX_STEPS};
use rekindle_kernels::sampling::SampleResult;
use rekindle_kernels::{Backend, Batch, Ceilings, DenseKvIo, KvFormat, KvGroup, Limits, PageIo};
use rekindle_models::{Checkpoint, Decoder, Drafted};

use crate::drafting::{DrafterPages, DrafterSource, LoadedDrafter};
use crate::states::{StateSpec, States};
use crate::transfer::PageTransfer;
use crate::{
    Block, Capacity, Device, Error, Executor, Loaded, MultiStepDecode, Options, Placement, PreparedPrefix, Step, tiers,
};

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
    /// By group. Any drafter's is the last.
    pages: Vec<B::Pages>,
    states: Option<States<B>>,
    /// For each of the `pages`, and then for any `states`.
    page_io: Vec<Arc<dyn PageIo>>,
    /// How many of the `pages` are the model's own.
    own_groups: usize,
    decoder: Decoder<B>,
    drafting: Option<LoadedDrafter<B>>,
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
        backend.set_kv_format(options.kv)?;
        let (spec, format, kv) = (checkpoint.spec(), backend.format(), options.kv);
        let (weights, free) = (checkpoint.bytes_on(&backend), backend.free_memory()?);
        let drafter = DrafterSource::open(&options.draft, checkpoint, &backend, free.saturating_sub(weights))?;
        let weights = weights + drafter.as_ref().map_or(0, |drafter| drafter.bytes_on(&backend));
        let too_large = |besides: &str| {
            let (name, weights, free) = (checkpoint.name(), size(weights), size(free));
            let stored = checkpoint.storage(format).name;
            let other_device = if device == Device::Cpu { "" } else { ", or --device cpu" };
            Error::Memory(format!(
                "{name} needs {weights} in {stored}{besides}, and {free} is free on {device}; choose a smaller \
                 model or a smaller weight format (--weights){other_device}"
            ))
        };
        if weights > free {
            return Err(too_large(""));
        }

        let sequences = tuning.sequences;
        let chunk = options.chunk.map_or(tuning.chunk, Into::into).min(spec.context_length);
        let limits = Limits { rows: chunk + sequences, outputs: sequences, context: spec.context_length };
        let kv_groups = spec.kv_groups();
        let (decoder, fingerprint) =
            tiers::fingerprint_during(checkpoint, &options.tiers, || Decoder::load(&mut backend, checkpoint, limits));
        let placed = decoder.and_then(|decoder| {
            let drafting =
                drafter.as_ref().map(|drafter| LoadedDrafter::load(&mut backend, drafter, limits)).transpose()?;
            backend.warm_up(limits)?;
            Ok((decoder, drafting, backend.batch(limits, &kv_groups)?))
        });
        let (decoder, drafting, loaded) = placed.map_err(|error| match error {
            rekindle_models::Error::Backend(OutOfMemory { .. }) => too_large(" plus the scratch memory of a step"),
            other => other.into(),
        })?;

        let required = kv_groups.iter().map(|&group| (group, false));
        let groups = required.chain(drafting.iter().map(|drafting| (KvGroup::full(drafting.shape), true)));
        let (shapes, mut specs): (Vec<_>, Vec<_>) = groups
            .map(|(KvGroup { shape, window }, optional)| {
                (shape, GroupSpec { kind: GroupKind::of(window), page_bytes: backend.page_bytes(shape), optional })
            })
            .unzip();
        let state = StateSpec::of(&backend, spec, matches!(drafter, Some(DrafterSource::Mtp(_))));
        specs.extend(state.map(StateSpec::group));
        let layout = cache_layout(options.cache_bytes, tuning.cache_share, backend.free_memory()?, &specs)?;
        let capacity = Capacity {
            pages: layout.pages(),
            sequences,
            chunk,
            mixed_chunk: tuning.mixed_chunk.min(chunk),
            steps: options.steps.map_or(tuning.steps, Into::into).min(MAX_STEPS),
            fixed_steps: options.steps.is_some(),
            free_rows: tuning.free_rows,
            drafter: drafting.as_ref().map(|drafting| drafting.capacity),
        };
        let pages = backend.shared_pages(&shapes, layout.slabs)?;
        let description = match kv {
            KvFormat::Full => backend.describe(),
            KvFormat::Q8 => format!("{}, {kv} KV", backend.describe()),
        };
        let placement = Placement { device, description, format, kv, layout, capacity };
        let states = state.map(|state| States::new(&mut backend, &pages[0], state)).transpose()?;
        let mut page_io = pages.iter().map(|pages| backend.page_io(pages)).collect::<Result<Vec<_>, _>>()?;
        page_io.extend(states.as_ref().map(|states| states.io.clone()));
        let checkpoints = (checkpoint, drafter.as_ref());
        let groups =
            tiers::attach(&backend.arithmetic(), &page_io, &placement, &options.tiers, checkpoints, fingerprint)?;
        let dense = kv_groups.iter().zip(&pages).map(|(group, pages)| DenseKvIo::new(&mut backend, pages, group.shape));
        let transfer = Arc::new(PageTransfer {
            groups: dense.collect::<Result<_, _>>()?,
            states: states.as_ref().map(States::dense_io),
            packer: backend.prefix_packer(&pages[0]),
        });
        let own_groups = kv_groups.len();
        let executor = Self { loaded, pages, states, page_io, own_groups, decoder, drafting, backend, placement };
        Ok(Loaded { executor: Box::new(executor), groups, transfer })
    }

    /// The drafter, and all that it works with.
    fn drafter(&mut self) -> (&mut LoadedDrafter<B>, &mut B, &Decoder<B>, DrafterPages<'_, B>) {
        let drafting = self.drafting.as_mut().expect("only a drafter's capacity allows its drafts");
        let (kv, states) = (&mut self.pages[self.own_groups], self.states.as_mut().map(|states| &mut states.pages));
        (drafting, &mut self.backend, &self.decoder, DrafterPages { kv, states })
    }

    /// Computes the logits of `batch`, and stores its `features` for the drafter.
    fn compute_logits(&mut self, batch: &Batch, features: &Batch) -> rekindle_kernels::Result<()> {
        let Self { backend, decoder, drafting, pages, states, loaded, own_groups, .. } = self;
        let states = states.as_mut().map(|states| &mut states.pages);
        let (pages, drafter_pages) = pages.split_at_mut(*own_groups);
        let Some(drafting) = drafting else {
            return backend.run(batch, loaded, |backend, batch| decoder.forward(backend, batch, pages, states));
        };
        backend.run(batch, loaded, |backend, batch| drafting.forward_target(backend, batch, decoder, pages, states))?;
        drafting.store_features(backend, features, &mut drafter_pages[0])
    }
}

impl<B: Backend> Executor for Runner<B> {
    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn prepare_pages(&mut self, ops: &[PageOp]) -> rekindle_kernels::Result<()> {
        for op in ops {
            match op {
                PageOp::Copy { group, copy } => match self.states.as_mut().filter(|_| *group == self.pages.len()) {
                    Some(states) => self.backend.copy_states(&mut states.pages, &[*copy])?,
                    None => self.backend.copy_pages(&mut self.pages[*group], &[*copy])?,
                },
                PageOp::Zero { group, pages } => {
                    // An earlier copy may still be reading the slab.
                    self.backend.wait()?;
                    pages.clone().try_for_each(|page| self.page_io[*group].zero(page))?;
                }
            }
        }
        self.backend.wait()
    }

    fn draft(&mut self, blocks: &[Block]) -> rekindle_kernels::Result<Vec<Vec<Drafted>>> {
        let (drafting, backend, decoder, mut pages) = self.drafter();
        drafting.draft(backend, decoder, &mut pages, blocks)
    }

    fn forward(&mut self, step: &Step) -> rekindle_kernels::Result<()> {
        self.compute_logits(&step.batch, &step.features)
    }

    fn wait(&mut self) -> rekindle_kernels::Result<()> {
        self.backend.wait()
    }

    fn sample(&mut self, step: &Step, samples: &mut Vec<SampleResult>) -> rekindle_kernels::Result<()> {
        let Self { backend, decoder, .. } = self;
        backend.sample(decoder.logits(), &step.sampling, samples)?;
        crate::candidates::report(backend, decoder.logits(), &step.candidates, samples)?;
        crate::ranks::report(backend, decoder.logits(), &step.ranked, samples)
    }

    fn multi_step_decode(&mut self, decode: &MultiStepDecode) -> rekindle_kernels::Result<Vec<Vec<AcceptedToken>>> {
        let (sequences, chains) =
            (Vec::from_iter(decode.sequences.iter().map(|scheduled| scheduled.sequence)), decode.chains());
        self.backend.start_multi_step(&sequences, &decode.sampling)?;
        for step in 0..decode.steps {
            if !chains.is_empty() {
                let (drafting, backend, decoder, mut pages) = self.drafter();
                drafting.queue_drafts(backend, decoder, &mut pages, decode, step)?;
            }
            let batches = decode.batches(step);
            self.compute_logits(&batches.target, &batches.features)?;
            self.backend.queue_sampling(self.decoder.logits())?;
        }
        self.backend.finish_multi_step()
    }

    fn take_key_weights(&mut self) -> Vec<Vec<u64>> {
        self.decoder.take_key_weights()
    }

    fn add_packed(&mut self, prefix: PreparedPrefix) -> rekindle_kernels::Result<u32> {
        let packed = prefix.0.downcast().expect("the prefix was prepared for another back end");
        Ok(self.backend.insert_packed(&mut self.pages[0], *packed))
    }

    fn remove_packed(&mut self, id: u32) -> rekindle_kernels::Result<()> {
        self.backend.remove_packed(&mut self.pages[0], id)
    }

    fn measure_ceilings(&mut self) -> rekindle_kernels::Result<Ceilings> {
        self.backend.measure_ceilings()
    }

    fn experts_read(&mut self) -> rekindle_kernels::Result<u64> {
        self.decoder.experts_read(&mut self.backend)
    }
}

fn cache_layout(asked: Option<usize>, share: f64, free: usize, groups: &[GroupSpec]) -> Result<SlabLayout, Error> {
    let budget = asked.unwrap_or((free as f64 * share) as usize);
    let layout = SlabLayout::within(budget, groups);
    let (cache, left, page, is_empty) =
        (size(budget), size(free), size(layout.bytes_for(1)), layout.longest_sequence() == 0);
    let problem = match asked {
        Some(_) if budget > free => {
            format!("a KV cache of {cache} exceeds the {left} left after loading; lower --cache-device")
        }
        Some(_) if is_empty => {
            format!(
                "a KV cache of {cache} is less than the {page} that the shortest sequence takes; raise --cache-device"
            )
        }
        None if is_empty => {
            format!("the {left} left after loading holds no KV cache; choose a smaller model")
        }
        _ => return Ok(layout),
    };
    Err(Error::Memory(problem))
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_fits_between_one_page_and_the_free_memory() {
        let groups = [GroupSpec { kind: GroupKind::Full, page_bytes: 100, optional: false }];
        let pages = |asked, free| {
            cache_layout(asked, 0.5, free, &groups).map(|layout| layout.pages()).map_err(|error| error.to_string())
        };
        assert_eq!(pages(None, 1000), Ok(5));
        assert_eq!(pages(Some(999), 1000), Ok(9));
        assert!(pages(Some(1001), 1000).unwrap_err().contains("lower --cache-device"));
        assert!(pages(Some(99), 1000).unwrap_err().contains("raise --cache-device"));
        assert!(pages(None, 150).unwrap_err().contains("smaller model"));
    }
}
