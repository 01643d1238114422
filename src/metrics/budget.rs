//! Spends bytes where they remove the most harm: which tensors get more bits, within a size.
//!
//! Each round takes the move with the best gain for its bytes that is still affordable. A move may pass over choices,
//! so a type that is poor value never hides a better one above it.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use crate::placement::layer_of;

/// One way to store a tensor. Harms are finite, and add up over tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub bytes: usize,
    pub harm: f64,
}

/// A move of one tensor from the choice that it had until then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Purchase {
    pub tensor: usize,
    pub choice: usize,
    pub extra_bytes: usize,
    pub gain: f64,
}

impl Purchase {
    /// Infinite for a move that costs nothing.
    pub fn gain_per_byte(&self) -> f64 {
        self.gain / self.extra_bytes as f64
    }
}

/// Every tensor starts at its first choice, and never moves to a smaller one. The purchases come in the order made, so
/// a tensor's last is its final choice; together they add at most `budget` bytes.
pub fn spend(tensors: &[Vec<Choice>], mut budget: usize) -> Vec<Purchase> {
    let best = |tensor: usize, from: usize, budget: usize| {
        let offers = tensors[tensor].iter().enumerate().filter_map(|(choice, next)| {
            let now = tensors[tensor][from];
            let (extra_bytes, gain) = (next.bytes.checked_sub(now.bytes)?, now.harm - next.harm);
            (extra_bytes <= budget && gain > 0.0).then_some(Offer(Purchase { tensor, choice, extra_bytes, gain }))
        });
        offers.max()
    };
    let mut offers: BinaryHeap<_> = (0..tensors.len()).filter_map(|tensor| best(tensor, 0, budget)).collect();
    let (mut held, mut purchases) = (vec![0; tensors.len()], Vec::new());
    while let Some(Offer(purchase)) = offers.pop() {
        if let Some(left) = budget.checked_sub(purchase.extra_bytes) {
            (budget, held[purchase.tensor]) = (left, purchase.choice);
            purchases.push(purchase);
        }
        offers.extend(best(purchase.tensor, held[purchase.tensor], budget));
    }
    purchases
}

/// Values of `--tensor-type` that give tensors, by their names, these types: one for each role and type.
pub fn rules<'a>(types: impl IntoIterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, kind) in types {
        let layer = layer_of(name);
        let rest = layer.and_then(|_| name.splitn(3, '.').nth(2)).unwrap_or(name);
        groups.entry((layer.is_some(), rest, kind)).or_default().extend(layer);
    }
    let rule = |((_, rest, kind), layers): ((bool, &str, &str), BTreeSet<usize>)| {
        let numbers = layers.iter().map(usize::to_string).collect::<Vec<_>>().join("|");
        let start = if layers.is_empty() { String::new() } else { format!(r"blk\.({numbers})\.") };
        format!("^{start}{}$={}", regex::escape(rest), kind.to_lowercase())
    };
    groups.into_iter().map(rule).collect()
}

/// Ordered by value; the earlier tensor and choice win a tie.
#[derive(PartialEq)]
struct Offer(Purchase);

impl Eq for Offer {}

impl Ord for Offer {
    fn cmp(&self, other: &Self) -> Ordering {
        let place = |Offer(own): &Self| Reverse((own.tensor, own.choice));
        self.0.gain_per_byte().total_cmp(&other.0.gain_per_byte()).then(place(self).cmp(&place(other)))
    }
}

impl PartialOrd for Offer {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_buy_most_and_poor_choices_are_passed_over() {
        let ladder = |steps: &[(usize, f64)]| steps.iter().map(|&(bytes, harm)| Choice { bytes, harm }).collect();
        let tensors = [
            ladder(&[(10, 8.0), (20, 7.9), (30, 1.0)]),
            ladder(&[(10, 2.0), (15, 1.0), (20, 0.9), (5, 0.0)]),
            ladder(&[(10, 1.0), (11, 1.5)]),
            vec![],
        ];
        let moves = |budget| Vec::from_iter(spend(&tensors, budget).iter().map(|own| (own.tensor, own.choice)));
        assert_eq!(moves(100), [(0, 2), (1, 1), (1, 2)]);
        assert_eq!(moves(25), [(0, 2), (1, 1)]);
        assert_eq!(moves(15), [(1, 1), (1, 2)]);
        assert_eq!(moves(4), []);
    }
}
