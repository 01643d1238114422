//! Finds the devices of this machine, real or virtual, and opens each when it is first needed.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};

use super::Share;
use super::halt::lock;
use super::tap::{Tap, Wrapped};
use crate::backend::cpu::{self, Cpu};
use crate::backend::cuda::{self, Cuda};
use crate::backend::{Backend, Device, Precision};
use crate::placement::{CPU, Capacity, Plan, bytes};

const MAX_VIRTUAL_DEVICES: usize = 256;

/// What one more queue on a GPU takes beside its buffers.
const QUEUE_BYTES: usize = 64 << 20;

/// `--virtual-devices N[:MiB]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualDevices {
    pub count: usize,
    /// Each one's memory; without it they share their carrier's.
    pub bytes: Option<usize>,
}

impl FromStr for VirtualDevices {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (count, size) = text.split_once(':').map_or((text, None), |(count, size)| (count, Some(size)));
        let count = count.parse().ok().filter(|count| (1..=MAX_VIRTUAL_DEVICES).contains(count));
        let count = count.with_context(|| format!("write N or N:MiB, with N from 1 to {MAX_VIRTUAL_DEVICES}"))?;
        let size = size.map(|size| size.parse::<u32>().with_context(|| format!("{size:?} is not a number of MiB")));
        Ok(Self { count, bytes: size.transpose()?.map(|size| (size as usize) << 20) })
    }
}

/// What the user asks of the machine.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub precision: Precision,
    /// Of the CPU back end.
    pub threads: usize,
    pub virtual_devices: Option<VirtualDevices>,
    /// Does not start the GPU driver.
    pub cpu_only: bool,
    /// Its GPUs are called `CUDA0` and up, so that one set of flags serves every rank.
    #[doc(hidden)]
    pub share: Share,
}

impl Default for Hardware {
    fn default() -> Self {
        let share = Share::default();
        Self { precision: Precision::Auto, threads: share.threads(), virtual_devices: None, cpu_only: false, share }
    }
}

pub type Opener = Box<dyn Fn() -> Result<Box<dyn Backend>> + Send + Sync>;

struct Entry {
    description: String,
    open: Opener,
    opened: Mutex<Option<Arc<Device>>>,
}

/// The CPU, then the GPUs. Opened devices stay open for later runs.
pub struct Machine {
    capacities: Vec<Capacity>,
    entries: Vec<Entry>,
    taps: Vec<Arc<dyn Tap>>,
    /// The name and free memory of what carries the virtual devices.
    carrier: Option<(String, usize)>,
    pub(super) threads: usize,
}

impl Machine {
    /// A machine with the CPU alone.
    pub fn cpu(precision: Precision, threads: usize) -> Result<Self> {
        Self::discover(&Hardware { precision, threads, cpu_only: true, ..Hardware::default() })
    }

    pub fn discover(hardware: &Hardware) -> Result<Self> {
        let &Hardware { precision, threads, virtual_devices, cpu_only, share } = hardware;
        let mut machine = Self { capacities: vec![], entries: vec![], taps: vec![], carrier: None, threads };
        let cpu = Cpu::new(precision, threads)?;
        let opener = |cpu: Cpu| -> Opener { Box::new(move || Ok(Box::new(cpu.clone()))) };
        let open_cpu = || opener(cpu.clone());
        let open_gpu = |index| -> Opener { Box::new(move || Ok(Box::new(Cuda::open(index, precision)?))) };
        let host = Capacity {
            name: "CPU".into(),
            bytes: host_bytes()? / share.count,
            gpu: false,
            sizes: cpu::sizes(precision),
        };
        machine.add(host.clone(), format!("{threads} threads, {}", cpu::instruction_set()), open_cpu());

        let (gpus, sizes) = (if cpu_only { vec![] } else { cuda::gpus()? }, cuda::sizes(precision));
        let (own, users) = share.gpus(gpus.len());
        let gpus = &gpus[own];
        let on_gpu = |index, bytes| Capacity { name: format!("CUDA{index}"), bytes, gpu: true, sizes: sizes.clone() };
        let Some(VirtualDevices { count, bytes: each }) = virtual_devices else {
            for (index, gpu) in gpus.iter().enumerate() {
                let number =
                    if index == gpu.index { String::new() } else { format!(", the machine's GPU {}", gpu.index) };
                let description = format!("{}, {}{number}", gpu.name, bytes(gpu.total_bytes));
                machine.add(on_gpu(index, gpu.free_bytes / users), description, open_gpu(gpu.index));
            }
            return Ok(machine);
        };
        let (carrier, name) = match gpus.first() {
            Some(gpu) => {
                (on_gpu(0, (gpu.free_bytes / users).saturating_sub((count - 1) * QUEUE_BYTES)), gpu.name.clone())
            }
            None => (host, "CPU".to_owned()),
        };
        for index in 0..count {
            let bytes = each.unwrap_or(carrier.bytes / count);
            let capacity = Capacity { name: format!("CUDA{index}"), bytes, ..carrier.clone() };
            let open = gpus.first().map_or_else(open_cpu, |gpu| open_gpu(gpu.index));
            machine.add(capacity, format!("virtual, carried by the {name}"), open);
        }
        machine.carrier = Some((name, carrier.bytes));
        Ok(machine)
    }

    /// Adds a device with any back end.
    pub fn add(&mut self, capacity: Capacity, description: String, open: Opener) {
        self.capacities.push(capacity);
        self.entries.push(Entry { description, open, opened: Mutex::new(None) });
    }

    /// Wraps every device that is opened from now on; those that are open are closed. A later tap sees a call first.
    pub fn tap(&mut self, tap: Arc<dyn Tap>) {
        self.entries.iter().for_each(|entry| *lock(&entry.opened) = None);
        self.taps.push(tap);
    }

    pub fn capacities(&self) -> &[Capacity] {
        &self.capacities
    }

    /// `index` is among [`Self::capacities`].
    pub fn device(&self, index: usize) -> Result<Arc<Device>> {
        let (Capacity { name, bytes, .. }, entry) = (&self.capacities[index], &self.entries[index]);
        let mut opened = lock(&entry.opened);
        if let Some(device) = &*opened {
            return Ok(device.clone());
        }
        let wrap = |backend, tap: &Arc<dyn Tap>| -> Box<dyn Backend> {
            Box::new(Wrapped { name: name.clone(), tap: tap.clone(), backend })
        };
        let backend = self.taps.iter().fold((entry.open)()?, wrap);
        Ok(opened.insert(Arc::new(Device::new(name, *bytes, backend))).clone())
    }

    /// Virtual devices may be given more memory than their carrier has, which a dry run does not mind.
    pub(super) fn check_carrier(&self, plan: &Plan) -> Result<()> {
        let Some((name, free)) = &self.carrier else { return Ok(()) };
        let carried = |device: &&usize| **device != CPU || !self.capacities[CPU + 1].gpu;
        let stations = plan.route.stations.iter().zip(&plan.layout.stations);
        let needed: usize =
            stations.map(|(at, memory)| at.devices.iter().filter(carried).count() * memory.bytes()).sum();
        ensure!(
            needed <= *free,
            "the virtual devices need {} together, but the {name}, which carries them, has {} free. Give them less \
             memory, or leave out :MiB so that they share what there is; --dry-run shows this plan without running it.",
            bytes(needed),
            bytes(*free)
        );
        Ok(())
    }
}

/// One line for each device.
impl fmt::Display for Machine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Available devices:")?;
        for (Capacity { name, bytes, .. }, entry) in self.capacities.iter().zip(&self.entries) {
            write!(out, "\n  {name}: {} ({} MiB free)", entry.description, bytes >> 20)?;
        }
        Ok(())
    }
}

/// The memory that this process can take, file pages counting as free. A container or a batch job may have a limit of
/// its own, on any control group above the process.
fn host_bytes() -> Result<usize> {
    let number = |path: &Path, key: &str| -> Option<usize> {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
    };
    let available = number(Path::new("/proc/meminfo"), "MemAvailable:").context("cannot read /proc/meminfo")? << 10;
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let left = |group: &Path| {
        let group = Path::new("/sys/fs/cgroup").join(group);
        Some(number(&group.join("memory.max"), "")?.saturating_sub(number(&group.join("memory.stat"), "anon ")?))
    };
    Ok(Path::new(own).ancestors().filter_map(left).fold(available, usize::min))
}
