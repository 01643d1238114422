//! The CPU has several ways to one product. Which one runs depends on the job and the machine, and must change no bit.

use crate::binary::Folder;

/// Each has matrices of 16,384 weights or more, which are decoded in place for 15 rows.
const MODELS: [&str; 3] = ["tiny-deepseek2-IQK.gguf", "tiny-qwen35moe-BF16.gguf", "tiny-lfm2moe-Q4_K_M.gguf"];

#[test]
fn weights_decoded_in_place_give_the_bits_of_packed_ones() {
    for folder in MODELS.map(Folder::with) {
        for precision in ["auto", "bf16"] {
            let [short, long] = [1, 40].map(|chunks| {
                folder.score(&format!("-dev none -c 16 --chunks {chunks} --precision {precision}")).ends(0)
            });
            assert_eq!(short.losses(), long.losses()[..1]);
        }
    }
}

/// On a processor without AVX-512, this shows less.
#[test]
fn narrower_instruction_sets_give_the_same_bits() {
    let line = "gperplexity -m model.gguf -f text.txt -dev none -c 300 --chunks 2 --json out.json";
    for folder in MODELS.map(Folder::with) {
        let [best, narrower @ ..] = ["", "avx2", "avx-vnni"]
            .map(|set| folder.script(&format!("GPERPLEXITY_SIMD={set} {line}")).ends(0).losses());
        assert_eq!(narrower, [best.clone(), best]);
    }
}
