//! The encoders, judged by the decoders, which `weight_types` holds to the formats' owners.

use gperplexity::quant::encode::{Encoder, Group, encode_row, writable};
use gperplexity::quant::{Rows, WeightType};

use crate::gaussian::gaussian;
use crate::support::relative_error;

const COLUMNS: usize = 768;

fn kinds() -> impl Iterator<Item = &'static WeightType> {
    writable().map(|name| WeightType::by_name(name).unwrap())
}

fn encoders() -> impl Iterator<Item = &'static Encoder> {
    kinds().filter(|kind| kind.is_quantized()).map(|kind| Encoder::of(kind).unwrap())
}

fn decoded(kind: &'static WeightType, bytes: &[u8], columns: usize) -> Vec<f32> {
    let mut values = vec![0.0; columns];
    Rows { kind, columns, bytes, scale: 1.0 }.decode(0, &mut values);
    values
}

fn round_trip(kind: &'static WeightType, x: &[f32], importance: &[f32]) -> Vec<f32> {
    let mut bytes = vec![0xff; kind.row_bytes(x.len())];
    encode_row(kind, x, importance, &mut bytes).unwrap();
    decoded(kind, &bytes, x.len())
}

fn packed(encoder: &Encoder, groups: &[Group], codes: &[u16]) -> Vec<f32> {
    let mut bytes = vec![0xff; encoder.kind.row_bytes(codes.len())];
    encoder.pack(groups, codes, &mut bytes);
    decoded(encoder.kind, &bytes, codes.len())
}

fn fitted(encoder: &Encoder, x: &[f32], importance: &[f32]) -> (Vec<Group>, Vec<u16>) {
    let (mut groups, mut codes) = (vec![Group::default(); x.len() / encoder.group], vec![0; x.len()]);
    encoder.fit(x, importance, &mut groups, &mut codes);
    (groups, codes)
}

fn uneven_importance() -> Vec<f32> {
    gaussian(COLUMNS, 9).iter().map(|value| (1.5 * value).exp()).collect()
}

#[test]
fn every_encoder_is_as_exact_as_the_better_peer() {
    // The better of llama.cpp and ik_llama.cpp on Gaussian data with an all-ones imatrix, in dB.
    let peers = "Q4_0 21.78 Q4_1 23.13 Q5_0 27.93 Q5_1 29.46 Q6_0 34.10 Q8_0 45.44 Q2_K 11.42 Q3_K 16.82 Q4_K 23.01 \
                 Q5_K 29.04 Q6_K 35.45 IQ4_NL 22.66 IQ4_XS 22.57 IQ3_K 17.65 IQ4_K 24.13 IQ5_K 30.01 IQ4_KSS 20.95 \
                 IQ2_KT 10.40 IQ3_KT 16.26 IQ4_KT 21.22";
    let (x, words) = (gaussian(64 * 4096, 0), Vec::from_iter(peers.split(' ')));
    for encoder in encoders() {
        let peer: f64 = words[words.iter().position(|&word| word == encoder.kind.name).unwrap() + 1].parse().unwrap();
        let found: Vec<_> = x.chunks(4096).flat_map(|x| round_trip(encoder.kind, x, &[1.0; 4096])).collect();
        let sqnr = -20.0 * relative_error(&found, &x).log10();
        assert!(sqnr >= peer, "{}: {sqnr:.2} dB", encoder.kind.name);
    }
}

#[test]
fn floats_round_to_nearest_even_and_stay_finite() {
    let x = [1.0 + 2f32.powi(-11), 1.0 + 3.0 * 2f32.powi(-11), 1.0 + 3.0 * 2f32.powi(-8), -7e4, f32::MAX];
    let as_type = |name| round_trip(WeightType::by_name(name).unwrap(), &x, &[1.0; 5]);
    assert_eq!(as_type("F32"), x);
    assert_eq!(as_type("F16"), [1.0, 1.0 + 2f32.powi(-9), x[2], -65504.0, 65504.0]);
    assert_eq!(as_type("BF16"), [1.0, 1.0, 1.0 + 2f32.powi(-6), -70144.0, f32::from_bits(0x7f7f_0000)]);
}

#[test]
fn no_input_gives_a_scale_that_is_not_finite() {
    let noise = gaussian(COLUMNS, 1);
    let scaled = |factor: f32| Vec::from_iter(noise.iter().map(|value| value * factor));
    let spiked = |spike: f32| Vec::from_iter((0..COLUMNS).map(|at| if at % 97 == 3 { spike } else { noise[at] }));
    let mut rows = vec![vec![0.0; COLUMNS], vec![-1.0; COLUMNS], vec![3e38; COLUMNS]];
    rows.extend([1e-44, 1e-30, 1e-9, 1e9, 1e20, 1e37].map(scaled));
    rows.extend([1e30, f32::INFINITY, f32::NAN].map(spiked));
    for encoder in encoders() {
        for (row, x) in rows.iter().enumerate() {
            for importance in [0.0, 1e-40, 1.0, 1e38, f32::NAN] {
                let mut bytes = vec![0; encoder.kind.row_bytes(COLUMNS)];
                encode_row(encoder.kind, x, &[importance; COLUMNS], &mut bytes).unwrap();
                let name = encoder.kind.name;
                encoder.kind.for_each_scale(&bytes, 1, |scale| assert!(scale.value.is_finite(), "{name}, row {row}"));
            }
        }
        assert!(round_trip(encoder.kind, &rows[0], &[0.0; COLUMNS]).iter().all(|&value| value == 0.0));
    }
}

#[test]
fn the_error_does_not_depend_on_units() {
    let noise = gaussian(4 * COLUMNS, 2);
    for kind in encoders().map(|encoder| encoder.kind) {
        let error = |size: f32, importance: f32| {
            let x: Vec<_> = noise.iter().map(|value| value * size).collect();
            relative_error(&round_trip(kind, &x, &vec![importance; x.len()]), &x)
        };
        let plain = error(1.0, 1.0);
        for (size, importance) in [(1e-3, 1.0), (3e3, 1.0), (1.0, 0.0), (0.02, 1e-30), (50.0, 1e35)] {
            let found = error(size, importance);
            assert!(found < 1.1 * plain, "{kind:?} at {size}, {importance}: {found} against {plain}");
        }
    }
}

#[test]
fn rows_of_one_sign_or_one_value_are_kept() {
    let noise = gaussian(COLUMNS, 3);
    let rows = [0.3, -0.3]
        .map(|middle| [0.0, 0.01].map(|spread| Vec::from_iter(noise.iter().map(|value| middle + spread * value))));
    for kind in encoders().map(|encoder| encoder.kind) {
        let plain = relative_error(&round_trip(kind, &noise, &[1.0; COLUMNS]), &noise);
        for x in rows.as_flattened() {
            let found = relative_error(&round_trip(kind, x, &[1.0; COLUMNS]), x);
            assert!(found < 1.1 * plain, "{kind:?} near {}: {found} against {plain}", x[0]);
        }
    }
}

#[test]
fn important_columns_get_less_error() {
    let (x, importance) = (gaussian(COLUMNS, 4), uneven_importance());
    for kind in encoders().map(|encoder| encoder.kind) {
        let weighted = |told: &[f32]| -> f32 {
            let found = round_trip(kind, &x, told);
            (0..COLUMNS).map(|at| importance[at] * (found[at] - x[at]).powi(2)).sum()
        };
        let (knowing, blind) = (weighted(&importance), weighted(&[1.0; COLUMNS]));
        assert!(knowing < 0.9 * blind, "{kind:?}: {knowing} against {blind}");
    }
}

#[test]
fn rounding_again_finds_the_nearest_level_and_packs_what_it_says() {
    let (x, importance, noise) = (gaussian(COLUMNS, 5), uneven_importance(), gaussian(COLUMNS, 6));
    let moved: Vec<_> = x.iter().zip(noise).map(|(x, noise)| x + 0.3 * noise).collect();
    for encoder in encoders() {
        let ((groups, mut codes), mut rounded) = (fitted(encoder, &x, &importance), moved.clone());
        let of_weights = |of: fn(&Group) -> f32| Vec::from_iter((0..COLUMNS).map(|at| of(&groups[at / encoder.group])));
        let (steps, offsets) = (of_weights(Group::step), of_weights(Group::offset));
        let width = if encoder.joint == 1 { 37 } else { encoder.joint };
        for first in (0..COLUMNS).step_by(width) {
            let own = first..COLUMNS.min(first + width);
            let (values, codes) = (&mut rounded[own.clone()], &mut codes[own.clone()]);
            match encoder.joint {
                1 => encoder.round(values, &steps[own.clone()], &offsets[own], codes),
                _ => encoder.round_joint(values, &importance[own], &groups[first / encoder.group], codes),
            }
        }
        let error = relative_error(&packed(encoder, &groups, &codes), &rounded);
        assert!(error < 1e-6, "{:?}: {error}", encoder.kind);
        for at in (0..COLUMNS).filter(|_| encoder.joint == 1) {
            let usable = encoder.levels().iter().filter(|&&level| level > -128.0);
            let distances = usable.map(|level| (steps[at] * level + offsets[at] - moved[at]).abs());
            let (least, found) = (distances.fold(f32::INFINITY, f32::min), (rounded[at] - moved[at]).abs());
            assert!((found - least).abs() <= 1e-5, "{:?}, weight {at}: {found} against {least}", encoder.kind);
        }
    }
}

#[test]
fn a_group_can_be_fitted_again_under_its_block() {
    let (x, importance) = (gaussian(COLUMNS, 7), [1.0; COLUMNS]);
    let other: Vec<_> = gaussian(COLUMNS, 8).iter().map(|value| 0.7 * value).collect();
    for encoder in encoders() {
        let (mut groups, mut codes) = fitted(encoder, &x, &importance);
        let plain = relative_error(&packed(encoder, &groups, &codes), &x);
        for ((other, group), codes) in
            other.chunks(encoder.group).zip(groups.chunks_mut(1)).zip(codes.chunks_mut(encoder.group))
        {
            encoder.refit(other, &importance[..encoder.group], group, codes);
        }
        let found = relative_error(&packed(encoder, &groups, &codes), &other);
        assert!(found < 1.1 * plain, "{:?}: {found} against {plain}", encoder.kind);
    }
}

#[test]
fn other_types_are_refused_by_name() {
    for kind in WeightType::all().filter(|kind| !kinds().any(|own| own == *kind)) {
        let error = encode_row(kind, &[0.0; 256], &[1.0; 256], &mut vec![0; kind.row_bytes(256)]).unwrap_err();
        assert!(error.to_string().starts_with(&format!("{} can be read but not written", kind.name)), "{error}");
    }
}
