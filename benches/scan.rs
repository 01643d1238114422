//! Bytes of a cached file that one core scans a second: `GPERPLEXITY_SMOLLM2=FOLDER cargo bench --bench scan`.

use std::path::Path;

use divan::Bencher;
use divan::counter::BytesCount;
use gperplexity::diagnose::scan::scan_model;
use gperplexity::gguf::ModelFile;

fn main() {
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global().expect("no pool has started");
    divan::main();
}

#[divan::bench(args = ["BF16", "Q8_0", "Q4_K_M"], sample_count = 5)]
fn scan(bencher: Bencher, recipe: &str) {
    let folder = std::env::var_os("GPERPLEXITY_SMOLLM2").expect("GPERPLEXITY_SMOLLM2 is set");
    let file = ModelFile::open(&Path::new(&folder).join(format!("smollm2-{recipe}.gguf"))).expect("the model opens");
    let bytes: usize = file.tensors().iter().map(|tensor| tensor.size()).sum();
    bencher.counter(BytesCount::new(bytes)).bench_local(|| scan_model(&file).expect("the model is read"));
}
