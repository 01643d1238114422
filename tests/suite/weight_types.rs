//! Every type's decoders against values that llama.cpp and ik_llama.cpp decoded, and against each other.

use std::path::Path;
use std::process::Command;

use gperplexity::gguf::ModelFile;
use gperplexity::quant::{Rows, WeightType};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// One matrix `NAME` for each type, with its values in `NAME.expected`.
pub fn vectors() -> ModelFile {
    ModelFile::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/vectors.gguf")).unwrap()
}

pub fn seeded() -> TestRng {
    TestRng::deterministic_rng(RngAlgorithm::ChaCha)
}

pub fn decode_all(rows: Rows, count: usize) -> Vec<f32> {
    let mut values = vec![f32::NAN; count * rows.columns];
    rows.decode(0, &mut values);
    values
}

fn assert_same_bits(name: &str, found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len(), "{name}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
        assert!(same, "{name}: value {at} is {found:?}, not {expected:?}");
    }
}

#[test]
fn cpu_decoders_match_the_vectors() {
    let (file, mut checked) = (vectors(), 0);
    for tensor in WeightType::all().filter_map(|kind| file.tensor(kind.name)) {
        let expected = file.tensor(&format!("{}.expected", tensor.name)).unwrap();
        assert_same_bits(&tensor.name, &tensor.to_f32(), bytemuck::cast_slice(expected.bytes()));
        checked += 1;
    }
    assert_eq!(checked, 82);
}

#[test]
fn every_half_float_is_decoded() {
    let halves: Vec<u16> = (0..=u16::MAX).collect();
    let kind = WeightType::by_name("f16").unwrap();
    let rows = Rows { kind, columns: halves.len(), bytes: bytemuck::cast_slice(&halves), scale: 1.0 };
    let expected: Vec<_> = halves.iter().map(|&bits| half::f16::from_bits(bits).to_f32()).collect();
    assert_same_bits("F16", &decode_all(rows, 1), &expected);
}

/// Reads cases from stdin and writes their values. Each lies at the end of its allocation and starts at an odd address.
const HOST_PROGRAM: &str = "
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define DEV static
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
float __uint_as_float(u32 bits) { float value; memcpy(&value, &bits, 4); return value; }
float f16_to_f32(u16 bits) { _Float16 value; memcpy(&value, &bits, 2); return value; }
typedef void Decoder(const u8*, u64, u32, u32, float (&)[8]);
void run(Decoder* decode) {
    u32 shape[3];
    if (fread(shape, 4, 3, stdin) != 3) exit(1);
    u8* rows = (u8*)malloc(shape[2] + 1) + 1;
    if (fread(rows, 1, shape[2], stdin) != shape[2]) exit(1);
    for (u32 row = 0; row < shape[0]; row++)
        for (u32 column = 0; column < shape[1]; column += 8) {
            float out[8];
            decode(rows, row, shape[1], column, out);
            fwrite(out, 4, shape[1] - column < 8 ? shape[1] - column : 8, stdout);
        }
}
";

/// On the vectors, and on random bytes in rows of an odd number of blocks.
#[test]
fn cuda_decoders_match_the_cpu() {
    let (file, folder, mut random) = (vectors(), tempfile::tempdir().unwrap(), seeded());
    let (mut source, mut calls, mut input, mut expected) = (HOST_PROGRAM.to_owned(), String::new(), vec![], vec![]);
    for kind in WeightType::all() {
        source += &format!("namespace {} {{\n{}}}\n", kind.name, kind.cuda_decoder());
        let (count, columns) = (32, 11 * kind.block);
        let mut bytes = vec![0; count * kind.row_bytes(columns)];
        random.fill_bytes(&mut bytes);
        let stored = file.tensor(kind.name).map(|tensor| (tensor.rows(), tensor.columns(), tensor.bytes()));
        for (count, columns, bytes) in [(count, columns, &bytes[..])].into_iter().chain(stored) {
            calls += &format!("run({}::decode8);\n", kind.name);
            input.extend([count, columns, bytes.len()].iter().flat_map(|&size| (size as u32).to_le_bytes()));
            input.extend(bytes);
            expected.push((kind.name, decode_all(Rows { kind, columns, bytes, scale: 1.0 }, count)));
        }
    }
    let path = |name| folder.path().join(name);
    std::fs::write(path("decoders.cpp"), format!("{source}int main() {{\n{calls}}}\n")).unwrap();
    std::fs::write(path("input"), input).unwrap();
    let compiler = Command::new("g++").args(["-ffp-contract=off", "decoders.cpp"]).current_dir(&folder).status();
    assert!(compiler.expect("g++ is installed").success());
    let output = Command::new(path("a.out")).stdin(std::fs::File::open(path("input")).unwrap()).output().unwrap();
    assert!(output.status.success());
    let mut found = bytemuck::pod_collect_to_vec::<u8, f32>(&output.stdout).into_iter();
    for (name, expected) in expected {
        assert_same_bits(name, &found.by_ref().take(expected.len()).collect::<Vec<_>>(), &expected);
    }
}

#[test]
fn ids_without_a_decoder_are_explained() {
    for (id, reason) in [(4, "retired"), (142, "PrismML"), (15, "activations"), (999, "unknown type 999")] {
        let error = WeightType::stored_as(id).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
