//! The part of a machine that one of several processes on it takes.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// Among the `count` processes on this machine.
    pub index: usize,
    pub count: usize,
    /// The launcher has hidden the others' GPUs from this process.
    pub has_own_gpus: bool,
}

/// The whole machine.
impl Default for Share {
    fn default() -> Self {
        Self { index: 0, count: 1, has_own_gpus: false }
    }
}

impl Share {
    /// Its part of the cores, unless it is bound to fewer.
    pub fn threads(&self) -> usize {
        // SAFETY: this only reads a setting.
        let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
        std::thread::available_parallelism().map_or(1, usize::from).min(cores / self.count).max(1)
    }

    /// Its GPUs among the visible ones, and how many processes use each of them.
    pub(super) fn gpus(&self, visible: usize) -> (Range<usize>, usize) {
        let first = |index: usize| index * visible / self.count;
        if self.has_own_gpus || visible == 0 {
            (0..visible, 1)
        } else if visible >= self.count {
            (first(self.index)..first(self.index + 1), 1)
        } else {
            let own = first(self.index);
            (own..own + 1, (0..self.count).filter(|&index| first(index) == own).count())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_gpu_is_used_and_its_users_know_their_number() {
        for (count, visible) in (1..10).flat_map(|count| (1..10).map(move |visible| (count, visible))) {
            let shares: Vec<_> =
                (0..count).map(|index| Share { index, count, has_own_gpus: false }.gpus(visible)).collect();
            for gpu in 0..visible {
                let users: Vec<_> = shares.iter().filter(|(own, _)| own.contains(&gpu)).collect();
                assert!(!users.is_empty() && users.iter().all(|(_, sharing)| *sharing == users.len()));
            }
            assert!(shares.iter().all(|(own, _)| !own.is_empty() && own.end <= visible));
        }
    }
}
