//! Calibrated quantization: takes a text through the base model and the quantized one side by side, and rounds each
//! module when they reach it.
//!
//! A module is rounded for the inputs that it will really get, to give the outputs that the base model has. Memory holds
//! the text's values at one place in the model, and one expert's Hessian, so it does not grow with the number of layers.

mod module;
mod store;
mod stream;

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, ensure};

pub use module::Calibrated;
pub use store::Store;

use super::{Model, Monitor, RunSettings, Runner, TextSettings, Tokens};
use crate::gguf::{Tensor, TensorLayout};
use crate::metrics::perplexity::Chunking;
use crate::placement::{CPU, bytes};
use crate::program::Sample;
use crate::quant::WeightType;
use crate::quant::encode::Encoder;
use module::{Aim, Evidence, Module};
use stream::{Stream, Text, live};

/// A text that is ready to calibrate a model.
pub struct Calibration<'a> {
    pub model: &'a Model,
    pub tokens: Tokens,
    pub samples: Vec<Sample>,
    settings: &'a RunSettings,
    monitor: &'a dyn Monitor,
}

/// Keeps the many short runs out of the log and the progress bar.
struct Quiet<'a>(&'a dyn Monitor);

impl Monitor for Quiet<'_> {
    fn cancel_flag(&self) -> Option<&AtomicBool> {
        self.0.cancel_flag()
    }
}

impl<'a> Calibration<'a> {
    /// Too short a text is refused here.
    pub fn prepare(
        model: &'a Model,
        text: &TextSettings,
        chunking: Chunking,
        settings: &'a RunSettings,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        let tokens = text.tokenize(&model.tokenizer()?, chunking.tokens_needed())?;
        let samples = chunking.whole_samples(&tokens.ids, tokens.bos)?;
        Ok(Self { model, tokens, samples, settings, monitor })
    }

    /// Rounds the tensors in `types` that have a block type and take part in a product, and shows each to `on_tensor`.
    /// The result is a scratch file in `folder`.
    pub fn run(
        &self,
        types: &HashMap<String, &'static WeightType>,
        folder: &Path,
        mut on_tensor: impl FnMut(Calibrated) -> Result<()>,
    ) -> Result<Store> {
        let (&Self { model, monitor, .. }, program) = (self, &self.model.description.program);
        let wanted = |tensor: &Tensor| types.get(&tensor.name).is_some_and(|kind| Encoder::of(kind).is_ok());
        let modules = module::find(program, wanted);
        let tensors = || modules.iter().flat_map(|module| &module.matrices).map(|matrix| &matrix.tensor);
        let layout =
            |own: &Tensor| TensorLayout { name: own.name.clone(), dims: own.dims.clone(), kind: types[&own.name] };
        let store = Store::new(folder, &Vec::from_iter(tensors().map(|tensor| layout(tensor))))?;

        let quiet = Quiet(monitor);
        let runner = &Runner::new(self.settings, &quiet)?;
        self.check_memory(&modules, runner.machine.capacities()[CPU].bytes)?;
        let whole = runner.plan(model, program.clone(), self.samples.clone())?;
        let text = &Text { model, runner, samples: &self.samples };
        let (mut base, mut own, mut reached) = (Stream::new(program), Stream::new(program), 0);
        let (all, mut done) = (tensors().map(|tensor| tensor.elements()).sum::<usize>(), 0);
        for module in &modules {
            let (started, step) = (Instant::now(), module.step);
            let activity =
                module.layer.map_or("the head".into(), |layer| format!("layer {}/{}", layer + 1, program.layers));
            let goes_on = move || monitor.step(done as f64 / all as f64, &activity);
            if reached < step {
                base.advance(text, reached..step)?;
                own.advance(text, reached..step)?;
            }
            let unrounded;
            let drift = match module.aim {
                Aim::Outputs => Some([&base.held[&module.input][..], &own.held[&module.input]]),
                Aim::Sum(sum) => {
                    base.advance(text, step..step + 1)?;
                    unrounded = own.peek(text, step..step + 1)?;
                    Some([&base.held[&sum][..], &unrounded[&sum]])
                }
                Aim::Weights => None,
            };
            let evidence = Evidence { own: &own.held, drift, rows: self.samples[0].tokens.len() };
            let device = runner.machine.device(whole.device_of(0, step))?;
            for tensor in module.round(&evidence, &device, &store, started, &goes_on)? {
                store.replace(&mut own.program, &tensor.name)?;
                on_tensor(tensor)?;
            }
            done += module.matrices.iter().map(|matrix| matrix.tensor.elements()).sum::<usize>();
            reached = step;
            if let Aim::Sum(_) = module.aim {
                own.advance(text, step..step + 1)?;
                reached += 1;
            }
        }
        Ok(store)
    }

    fn check_memory(&self, modules: &[Module], free: usize) -> Result<()> {
        let (program, rows) = (&self.model.description.program, self.samples[0].tokens.len());
        let needs = |module: &Module| {
            let values: usize = live(program, module.step).into_iter().map(|value| program.shape(value).width).sum();
            let columns = module.matrices[0].inputs();
            let drifts = if let Aim::Sum(sum) = module.aim { program.shape(sum).width } else { columns };
            // Both models' values, and as much again for the results of a run and for the engine. The Hessian and the
            // drift are there three times: on the device, summed, and factorised or halved.
            [3 * values * rows, 3 * columns * (columns + drifts)].map(|count| count * size_of::<f32>())
        };
        let [chunk, fixed] = modules.iter().map(needs).fold([1, 0], |[a, b], [c, d]| [a.max(c), b.max(d)]);
        let (chunks, most) = (self.samples.len(), free.saturating_sub(fixed) / chunk);
        let advice = if most > 0 { format!("use --chunks {most} or fewer") } else { "use --imatrix instead".into() };
        let (needed, free) = (bytes(fixed + chunks * chunk), bytes(free));
        ensure!(
            chunks <= most,
            "calibrating on {chunks} chunks needs {needed} of memory, and {free} is free: {advice}"
        );
        Ok(())
    }
}
