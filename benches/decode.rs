//! Weights decoded a second by one core, for every type: `cargo bench --bench decode`.

use divan::Bencher;
use divan::counter::ItemsCount;
use gperplexity::quant::{Rows, WeightType};

const ROWS: usize = 256;
const AT_ONCE: usize = 2;
const COLUMNS: usize = 2048;

fn main() {
    divan::main();
}

#[divan::bench(args = WeightType::all().map(|kind| kind.name), sample_count = 20)]
fn decode(bencher: Bencher, name: &str) {
    let kind = WeightType::by_name(name).expect("the name is from the table");
    // Any bytes decode. These make no scale subnormal, which would slow some processors.
    let byte = |at: usize| 0x20 + (at.wrapping_mul(0x9e37_79b9) >> 16) as u8 % 0x20;
    let bytes: Vec<_> = (0..ROWS * kind.row_bytes(COLUMNS)).map(byte).collect();
    let (rows, mut out) = (Rows { kind, columns: COLUMNS, bytes: &bytes, scale: 1.0 }, vec![0.0; AT_ONCE * COLUMNS]);
    bencher.counter(ItemsCount::new(ROWS * COLUMNS)).bench_local(|| {
        (0..ROWS).step_by(AT_ONCE).for_each(|row| rows.decode(row, divan::black_box(&mut out)));
    });
}
