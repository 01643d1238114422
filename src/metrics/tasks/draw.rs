//! The two ways in which llama-perplexity draws tasks, both from MT19937 with the seed 1.

use rand_mt::Mt;

/// HellaSwag's. C++ leaves the reduction to a range open; this is that of GCC's library, which Linux builds use.
pub(super) fn keeping_order(total: usize, count: usize) -> Vec<usize> {
    let (mut generator, mut left) = (Mt::new(1), Vec::from_iter(0..total));
    let mut draw = || loop {
        let size = left.len() as u64;
        let product = u64::from(generator.next_u32()) * size;
        if product % (1 << 32) >= (1 << 32) % size {
            return left.remove((product >> 32) as usize);
        }
    };
    (0..count).map(|_| draw()).collect()
}

/// The other modes'. F32 can round the largest outputs up to 1, hence the `min`.
pub(super) fn swapping(total: usize, count: usize) -> Vec<usize> {
    let (mut generator, mut left) = (Mt::new(1), Vec::from_iter(0..total));
    let mut draw = || {
        let at = generator.next_u32() as f32 / 2f32.powi(32) * left.len() as f32;
        left.swap_remove((at as usize).min(left.len() - 1))
    };
    (0..count).map(|_| draw()).collect()
}

#[cfg(test)]
mod tests {
    use crate::metrics::tasks::Mode;

    #[test]
    fn the_draws_are_those_of_llama_perplexity() {
        assert_eq!(Mode::Hellaswag.draw(10_042, 8), [4187, 10013, 7233, 9363, 1, 1286, 3036, 10032]);
        assert_eq!(Mode::Winogrande.draw(1266, 8), [527, 1261, 910, 1177, 0, 161, 380, 1257]);
        assert_eq!(Mode::Hellaswag.draw(100, 400)[..4], [41, 99, 71, 92]);
        assert_eq!(Mode::MultipleChoice.draw(3, 0), [0, 1, 2]);
        assert_eq!(Mode::MultipleChoice.draw(3, 9), [0, 1, 2]);
    }
}
