//! Finds this process's place in a job that `mpirun` or `srun` has started, from what they put in the environment.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::engine::Share;

const MAX_RANKS: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
    /// Its part of the machine that it runs on.
    pub node: Share,
    /// Tells jobs apart that use one work folder at one time. It may be empty, and may recur.
    pub(super) launch: String,
}

impl Rank {
    /// None for a process that is alone.
    pub fn find() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let has = |name| variable(name).is_some();
        let number = |name| -> Result<usize> {
            variable(name).and_then(|text| text.parse().ok()).with_context(|| format!("{name} is not set to a number"))
        };
        let numbers = |[a, b, c]: [&'static str; 3]| anyhow::Ok([number(a)?, number(b)?, number(c)?]);
        // mpirun starts its ranks through srun, whose variables they inherit, so it comes first. A batch script has most
        // of Slurm's variables without being one of the tasks, and so has the shell that salloc starts.
        let ([index, count, local], on_node, launch, binds) = if has("OMPI_COMM_WORLD_SIZE") {
            let own = numbers(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"])?;
            (own, number("OMPI_COMM_WORLD_LOCAL_SIZE")?, &["PMIX_NAMESPACE"][..], false)
        } else if has("MPI_LOCALNRANKS") {
            (numbers(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"])?, number("MPI_LOCALNRANKS")?, &[][..], false)
        } else if has("SLURM_STEP_NUM_TASKS") {
            let own = numbers(["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"])?;
            let list = variable("SLURM_STEP_TASKS_PER_NODE").unwrap_or_default();
            let on_node = tasks_on_node(&list, number("SLURM_NODEID")?);
            let on_node = on_node.with_context(|| format!("cannot read SLURM_STEP_TASKS_PER_NODE, {list:?}"))?;
            let binds = ["SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND"].map(&variable);
            let binds = binds.iter().flatten().any(|value| value != "none");
            (own, on_node, &["SLURM_JOB_ID", "SLURM_STEP_ID"][..], binds)
        } else {
            return Ok(None);
        };
        ensure!(count <= MAX_RANKS, "there are {count} ranks; the limit is {MAX_RANKS}");
        ensure!(
            index < count && local < on_node && on_node <= count,
            "the environment says rank {index} of {count}, and {local} of {on_node} on this machine"
        );
        let node = Share { index: local, count: on_node, has_own_gpus: binds };
        let launch = launch.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join(" ");
        Ok((count > 1).then_some(Self { index, count, node, launch }))
    }

    /// Its part of a run's samples.
    pub(super) fn share(&self, samples: usize) -> Range<usize> {
        (self.index * samples).div_ceil(self.count)..((self.index + 1) * samples).div_ceil(self.count)
    }
}

/// Reads a list such as `2(x3),1`.
fn tasks_on_node(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (tasks, nodes) = entry.strip_suffix(')').map_or(Some((entry, "1")), |entry| entry.split_once("(x"))?;
        match node.checked_sub(nodes.parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Option<([usize; 4], bool)>> {
        let variable = |name: &str| {
            variables.split_whitespace().find_map(|own| own.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
        };
        let brief = |Rank { index, count, node, .. }| ([index, count, node.index, node.count], node.has_own_gpus);
        Ok(Rank::from_variables(variable)?.map(brief))
    }

    #[test]
    fn each_launcher_is_understood_and_a_batch_script_is_alone() {
        let script = "SLURM_PROCID=0 SLURM_NTASKS=7 SLURM_LOCALID=0 SLURM_NODEID=0";
        assert_eq!(find(script).unwrap(), None);
        let task = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x3),1";
        assert_eq!(find(&format!("{task} SLURM_NODEID=2")).unwrap(), Some(([5, 7, 1, 2], false)));
        assert_eq!(find(&format!("{task} SLURM_NODEID=2 SLURM_GPUS_PER_TASK=1")).unwrap(), Some(([5, 7, 1, 2], true)));
        assert!(find(&format!("{task} SLURM_NODEID=3")).is_err() && find(&format!("{task} SLURM_NODEID=4")).is_err());
        let mpich = format!("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 {task}");
        assert_eq!(find(&mpich).unwrap(), Some(([3, 4, 0, 1], false)));
    }
}
