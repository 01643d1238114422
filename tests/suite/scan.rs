//! The weight scan names planted damage, and finds none in sound models.

use std::os::unix::fs::FileExt;
use std::path::Path;

use gperplexity::diagnose::scan::{Finding, Place, Problem, Scanner, scan_model};
use gperplexity::gguf::{Metadata, ModelFile, Tensor, TensorLayout, Writer};
use gperplexity::quant::{Rows, WeightType};
use proptest::prelude::Rng;
use tempfile::NamedTempFile;

use crate::support::{model, outside};
use crate::weight_types::{decode_all, seeded, vectors};

const MOE: &str = "tiny-lfm2moe-Q8_0.gguf";

/// A copy of a model, to be damaged.
struct Copy(NamedTempFile, ModelFile);

impl Copy {
    fn of(path: &Path) -> Self {
        let copy = NamedTempFile::new().unwrap();
        std::fs::copy(path, &copy).unwrap();
        let file = ModelFile::open(copy.path()).unwrap();
        Self(copy, file)
    }

    fn alone(tensor: &Tensor) -> Self {
        let layout = TensorLayout { name: tensor.name.clone(), dims: tensor.dims.clone(), kind: tensor.kind };
        let mut writer = Writer::new(NamedTempFile::new().unwrap(), &Metadata::default(), &[layout]).unwrap();
        writer.append(tensor.bytes()).unwrap();
        Self::of(writer.finish().unwrap().path())
    }

    fn tensor(&self, part: &str) -> &Tensor {
        self.1.tensors().iter().find(|tensor| tensor.name.contains(part)).unwrap()
    }

    /// The findings while `bytes` stand at byte `offset` of `tensor`.
    fn scan_with(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Vec<Finding> {
        self.with(tensor.extent.start + offset, bytes, || scan_model(&self.1).unwrap())
    }

    fn with<T>(&self, offset: usize, bytes: &[u8], run: impl FnOnce() -> T) -> T {
        let (file, mut before) = (self.0.as_file(), bytes.to_vec());
        file.read_exact_at(&mut before, offset as u64).unwrap();
        file.write_all_at(bytes, offset as u64).unwrap();
        let result = run();
        file.write_all_at(&before, offset as u64).unwrap();
        result
    }
}

fn problems(findings: &[Finding]) -> Vec<Problem> {
    findings.iter().map(|finding| finding.problem).collect()
}

fn assert_sound(folder: &Path) {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_small_model = |path: &std::path::PathBuf| {
        path.extension().is_some_and(|extension| extension == "gguf") && path.metadata().unwrap().len() < 1 << 29
    };
    let models: Vec<_> = paths.filter(is_small_model).collect();
    assert!(!models.is_empty());
    for path in models {
        let findings = scan_model(&ModelFile::open(&path).unwrap()).unwrap();
        assert!(findings.iter().all(|finding| !finding.fault), "{}: {}", path.display(), findings[0]);
    }
}

#[test]
fn sound_models_have_no_fault() {
    assert_sound(&model(""));
    assert_eq!(scan_model(&vectors()).unwrap(), []);
    outside("GPERPLEXITY_SMOLLM2").inspect(|folder| assert_sound(folder));
}

/// The decoder is the judge: wherever random bytes make a weight non-finite, the scan must name that row.
#[test]
fn a_nan_planted_anywhere_in_any_type_is_named() {
    let (file, mut random) = (vectors(), seeded());
    // NVFP4's scales have no pattern for NaN.
    for tensor in WeightType::all().filter(|kind| kind.name != "NVFP4").filter_map(|kind| file.tensor(kind.name)) {
        let (copy, mut named) = (Copy::alone(tensor), 0);
        let tensor = copy.tensor("");
        while named < 5 {
            let (length, mut bytes) = (1 + random.next_u32() as usize % 8, tensor.bytes().to_vec());
            let offset = random.next_u32() as usize % (bytes.len() - length + 1);
            bytes[offset..offset + length].fill(0xff);
            let mut rows = Rows { bytes: &bytes, ..tensor.stored_rows() };
            rows.scale = tensor.kind.tensor_scale(&bytes);
            let values = decode_all(rows, tensor.rows());
            let Some(first) = values.iter().position(|value| !value.is_finite()) else { continue };
            let findings = copy.scan_with(tensor, 0, &bytes);
            let is_it = |place: &Place| {
                let near = (place.offset - tensor.extent.start).abs_diff(offset) < 8;
                near && place.row.is_none_or(|row| row == first / tensor.columns())
            };
            assert!(findings.iter().any(|finding| finding.fault && finding.places.iter().any(is_it)), "{findings:?}");
            named += 1;
        }
    }
}

#[test]
fn a_nan_is_placed_by_expert_row_block_and_byte() {
    let copy = Copy::of(&model(MOE));
    let tensor = copy.tensor("ffn_up_exps");
    let (blocks, offset) = (tensor.columns() / 32, (3 * tensor.dim(1) + 5) * tensor.row_bytes() + 34);
    let [finding] = &copy.scan_with(tensor, offset, &[0x00, 0x7e])[..] else { panic!("not one finding") };
    let (name, block, byte) = (&tensor.name, 5 * blocks + 1, tensor.extent.start + offset);
    assert_eq!(
        finding.to_string(),
        format!(
            "{name} (Q8_0): 1 non-finite scale: NaN at expert 3, row 5, block {block}, byte {byte} of the file \
             (1 in expert 3)"
        )
    );
    assert_eq!(serde_json::to_value(finding).unwrap()["places"][0]["expert"], 3);

    let findings = copy.scan_with(tensor, 0, &vec![0xff; tensor.size()]);
    assert_eq!((findings[0].count, findings[0].places.len()), (tensor.elements() / 32, 16));
    assert_eq!(findings[0].experts.len(), tensor.dim(2));
}

#[test]
fn finite_damage_is_a_fault_and_what_models_have_is_not() {
    let copy = Copy::of(&model(MOE));
    let (matrix, experts, norm) = (copy.tensor("attn_q.weight"), copy.tensor("ffn_up_exps"), copy.tensor("ffn_norm"));
    let zeroed = |tensor: &Tensor, offset, count| problems(&copy.scan_with(tensor, offset, &vec![0; count]));
    let (row, expert) = (matrix.row_bytes(), experts.size() / experts.dim(2));
    assert_eq!(zeroed(matrix, 0, matrix.size()), [Problem::AllZero]);
    assert_eq!(zeroed(norm, 0, norm.size()), [Problem::AllZero]);
    assert_eq!(zeroed(matrix, 3 * row, 10 * row), [Problem::ZeroRows]);
    assert_eq!(zeroed(matrix, row, matrix.size() / 2), [Problem::Hole, Problem::ZeroRows]);
    assert_eq!(zeroed(experts, expert, 2 * expert), [Problem::DeadExperts]);
    assert_eq!(zeroed(experts, expert + 100, 4096), [Problem::Hole, Problem::ZeroRows]);
    assert_eq!(problems(&copy.scan_with(matrix, 340, &[0xff, 0x7b])), [Problem::Absurd]);
    assert_eq!(problems(&copy.scan_with(matrix, 341, &[matrix.bytes()[341] ^ 0x40])), [Problem::Absurd]);
    assert_eq!(problems(&copy.scan_with(norm, 8, &1e9f32.to_le_bytes())), [Problem::Absurd]);

    let mut large = experts.bytes()[..expert].to_vec();
    large.chunks_mut(34).for_each(|block| block[1] |= 0x60);
    assert_eq!(problems(&copy.scan_with(experts, 0, &large)), [Problem::BeyondF16]);
    let mut padded = experts.bytes().to_vec();
    padded.chunks_mut(experts.row_bytes()).for_each(|row| row[68..].fill(0));
    padded[10 * experts.row_bytes()..20 * experts.row_bytes()].fill(0);
    assert_eq!(problems(&copy.scan_with(experts, 0, &padded)), [Problem::ZeroRows]);

    let copy = Copy::of(&model("tiny-qwen2-Q8_0.gguf"));
    assert_eq!(copy.scan_with(copy.tensor("attn_q.bias"), 0, &vec![0; copy.tensor("attn_q.bias").size()]), []);
}

/// A run stops at the first damaged tensor, and must still tell of the whole hole.
#[test]
fn a_hole_is_followed_from_any_tensor_that_shows_it() {
    let copy = Copy::of(&model(MOE));
    let (start, swallowed) = (copy.tensor("blk.0.ffn_down").extent.start + 5000, copy.tensor("blk.0.ffn_gate"));
    copy.with(start, &vec![0; 1 << 19], || {
        let scanner = Scanner::new(&copy.1);
        assert!(!scanner.feed(swallowed, 0, &swallowed.bytes()[..swallowed.size() / 2]));
        assert!(scanner.feed(swallowed, 0, swallowed.bytes()));
        assert_eq!(scanner.finish_some(|_| false, |_| Ok(())).unwrap(), scan_model(&copy.1).unwrap());
    });
}

#[test]
fn holes_are_found_however_the_tensors_are_fed() {
    let mut random = seeded();
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    for name in [MOE, "tiny-deepseek2-IQK.gguf", "tiny-qwen35moe-BF16.gguf"] {
        let copy = Copy::of(&model(name));
        let (first, size) = (copy.1.tensors()[0].extent.start, copy.0.path().metadata().unwrap().len() as usize);
        for _ in 0..20 {
            let length = 4096 << below(7);
            let start = first + below(size - first - length);
            let (whole, fed) = copy.with(start, &vec![0; length], || {
                let scanner = Scanner::new(&copy.1);
                for tensor in copy.1.tensors().iter().flat_map(|tensor| [tensor; 5]) {
                    let from = below(tensor.size());
                    scanner.feed(tensor, from, &tensor.bytes()[from..=from + below(tensor.size() - from)]);
                }
                (scan_model(&copy.1).unwrap(), scanner.finish().unwrap())
            });
            assert_eq!(whole, fed);
            let hole = whole.iter().find(|finding| finding.problem == Problem::Hole);
            let is_it =
                |hole: &Finding| hole.places[0].offset.abs_diff(start) < 64 && hole.count.abs_diff(length) < 128;
            assert!(hole.is_some_and(is_it), "{name}: {length} zeros from {start}: {whole:?}");
        }
    }
}
