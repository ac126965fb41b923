//! A queue of work on the card: copies, kernel launches, and graphs that replay them.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::{mem, ptr};

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{result, sys};

use super::card::Card;
use super::memory::{Memory, Place};
use super::module::Kernel;
use crate::Result;

/// The driver's name for a stream that each thread has to itself.
const PER_THREAD: sys::CUstream = ptr::without_provenance_mut(2);
const MAX_ARGUMENTS: usize = 24;

pub struct Stream {
    pub card: &'static Card,
    raw: sys::CUstream,
    /// While a graph is recorded, the memory that it refers to.
    recorded: RefCell<Option<Vec<Memory>>>,
    /// Keeps the next kernel from starting early.
    fenced: Cell<bool>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}

/// The grid of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(blocks: [usize; 3], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// A thread for each column of each row.
    pub fn over(rows: usize, columns: usize) -> Self {
        Self::new([rows, columns.div_ceil(256), 1], 256)
    }
}

impl Stream {
    pub fn new(card: &'static Card) -> Result<Self> {
        card.bind()?;
        Ok(Self {
            card,
            raw: result::stream::create(StreamKind::NonBlocking)?,
            recorded: RefCell::default(),
            fenced: Cell::default(),
        })
    }

    pub fn of_this_thread(card: &'static Card) -> Self {
        Self { card, raw: PER_THREAD, recorded: RefCell::default(), fenced: Cell::default() }
    }

    /// The handle, with its card bound to this thread.
    pub fn raw(&self) -> Result<sys::CUstream> {
        self.card.bind()?;
        Ok(self.raw)
    }

    /// The address of `bytes` bytes that work on this stream will use.
    pub fn address(&self, place: Place, bytes: usize) -> u64 {
        if let Some(recorded) = &mut *self.recorded.borrow_mut() {
            recorded.push(place.memory.clone());
        }
        place.address(bytes)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        Ok(unsafe { result::stream::synchronize(self.raw()?) }?)
    }

    pub fn zeroed(&self, bytes: usize, what: &'static str) -> Result<Memory> {
        let memory = Memory::uninitialized(self.card, bytes, what)?;
        self.zero(memory.start(), bytes)?;
        Ok(memory)
    }

    pub fn uploaded(&self, bytes: &[u8], what: &'static str) -> Result<Memory> {
        let memory = Memory::uninitialized(self.card, bytes.len(), what)?;
        self.upload(bytes, memory.start())?;
        Ok(memory)
    }

    pub fn zero(&self, place: Place, bytes: usize) -> Result<()> {
        // SAFETY: `address` checks the range.
        Ok(unsafe { result::memset_d8_async(self.address(place, bytes), 0, bytes, self.raw()?) }?)
    }

    /// The driver reads ordinary memory before this returns. Pinned memory must stay unchanged until the next `wait`.
    pub fn upload(&self, from: &[u8], to: Place) -> Result<()> {
        // SAFETY: `address` checks the range.
        Ok(unsafe { result::memcpy_htod_async(self.address(to, from.len()), from, self.raw()?) }?)
    }

    /// Waits for the copy, and so for all earlier work.
    pub fn download(&self, from: Place, to: &mut [u8]) -> Result<()> {
        let from = self.address(from, to.len());
        // SAFETY: `address` checked the range, and `to` stays borrowed until the copy is done.
        unsafe { result::memcpy_dtoh_async(to, from, self.raw()?) }?;
        self.wait()
    }

    pub fn copy(&self, from: Place, to: Place, bytes: usize) -> Result<()> {
        let (from, to) = (self.address(from, bytes), self.address(to, bytes));
        // SAFETY: `address` checked the ranges.
        Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, self.raw()?) }?)
    }

    /// Has the next kernel wait for all earlier ones, which have written what it may read before its turn.
    pub fn fence(&self) {
        self.fenced.set(true);
    }

    /// Does nothing if the grid is empty.
    ///
    /// # Safety
    /// `arguments` match the kernel's parameters, and on this grid it stays within the buffers that they name.
    pub unsafe fn launch(&self, kernel: &Kernel, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_in_clusters(kernel, grid, 1, arguments) }
    }

    /// The same, with clusters of `depth` blocks along the grid's last dimension. Only Hopper has clusters of several.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_in_clusters(
        &self,
        kernel: &Kernel,
        grid: Grid,
        depth: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let mut words = [0; MAX_ARGUMENTS];
        let mut pointers = [ptr::null_mut(); MAX_ARGUMENTS];
        for ((argument, word), pointer) in arguments.iter().zip(&mut words).zip(&mut pointers[..arguments.len()]) {
            *pointer = match argument.value(self) {
                Value::Word(value) => {
                    *word = value;
                    ptr::from_mut(word).cast()
                }
                Value::Structure(start) => start.cast_mut(),
            };
        }

        // SAFETY: all zeros is a valid attribute.
        let [mut overlap, mut cluster]: [sys::CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        cluster.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) = (1, 1, depth as u32);
        let (overlaps, mut attributes) = (!self.fenced.take() && kernel.starts_early, [overlap, cluster]);
        let attributes = &mut attributes[usize::from(!overlaps)..1 + usize::from(depth > 1)];
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: grid.blocks[2] as u32,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.raw()?,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the caller vouches for the arguments, which the driver copies.
        Ok(unsafe { sys::cuLaunchKernelEx(&config, kernel.function, pointers.as_mut_ptr(), ptr::null_mut()) }
            .result()?)
    }

    /// Until `end_recording`, work is recorded instead of run. Other threads may go on using the card.
    pub fn begin_recording(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe {
            result::stream::begin_capture(self.raw()?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
        }?;
        self.recorded.replace(Some(Vec::new()));
        Ok(())
    }

    pub fn end_recording(&self) -> Result<Graph> {
        let memory = self.recorded.take().unwrap_or_default();
        let mut raw = ptr::null_mut();
        // SAFETY: the recording is destroyed once, and the executable graph does not refer to it.
        unsafe {
            let recording = result::stream::end_capture(self.raw()?)?;
            let outcome = sys::cuGraphInstantiateWithFlags(&mut raw, recording, 0).result();
            result::graph::destroy(recording).and(outcome)?;
        }
        Ok(Graph { card: self.card, raw, _memory: memory })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the graph keeps its memory alive, and modules are never unloaded.
        Ok(unsafe { result::graph::launch(graph.raw, self.raw()?) }?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.raw != PER_THREAD && self.card.bind().is_ok() {
            // SAFETY: the driver lets queued work finish first.
            let _ = unsafe { result::stream::destroy(self.raw) };
        }
    }
}

pub struct Graph {
    card: &'static Card,
    raw: sys::CUgraphExec,
    _memory: Vec<Memory>,
}

// SAFETY: a graph may move between threads, as long as only one uses it at a time.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.card.bind();
        // SAFETY: the driver lets a running replay finish first.
        let _ = unsafe { result::graph::exec_destroy(self.raw) };
    }
}

pub trait Argument {
    fn value(&self, stream: &Stream) -> Value;
}

pub enum Value {
    /// A smaller value takes the low bytes.
    Word(u64),
    Structure(*const c_void),
}

/// A structure that a kernel takes by value.
pub struct ByValue<T>(pub T);

impl<T> Argument for ByValue<T> {
    fn value(&self, _: &Stream) -> Value {
        Value::Structure(ptr::from_ref(&self.0).cast())
    }
}

/// Kernels take sizes as 32 bits.
impl Argument for usize {
    fn value(&self, _: &Stream) -> Value {
        Value::Word(u32::try_from(*self).expect("a size fits 32 bits").into())
    }
}

impl Argument for f32 {
    fn value(&self, _: &Stream) -> Value {
        Value::Word(self.to_bits().into())
    }
}

impl Argument for Place<'_> {
    fn value(&self, stream: &Stream) -> Value {
        Value::Word(stream.address(*self, 0))
    }
}

impl Argument for Memory {
    fn value(&self, stream: &Stream) -> Value {
        self.start().value(stream)
    }
}

impl Argument for Option<&Memory> {
    fn value(&self, stream: &Stream) -> Value {
        self.map_or(Value::Word(0), |memory| memory.value(stream))
    }
}
