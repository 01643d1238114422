//! Weight types: their sizes, and one decoder each for the CPU and the GPU.

#[derive(Debug)]
pub struct WeightType {
    pub id: u32,
    pub name: &'static str,
    /// Weights in a block.
    pub block: usize,
    pub block_bytes: usize,
    /// Bytes before a row's first block.
    pub row_header: usize,
    /// How many consecutive rows are stored as one interleaved group.
    pub interleave: usize,
}

const fn row(
    id: u32,
    name: &'static str,
    block: usize,
    block_bytes: usize,
    row_header: usize,
    interleave: usize,
) -> WeightType {
    WeightType { id, name, block, block_bytes, row_header, interleave }
}

static TYPES: &[WeightType] = &[
    row(0, "F32", 1, 4, 0, 1),
    row(1, "F16", 1, 2, 0, 1),
    row(2, "Q4_0", 32, 18, 0, 1),
    row(3, "Q4_1", 32, 20, 0, 1),
    row(6, "Q5_0", 32, 22, 0, 1),
    row(7, "Q5_1", 32, 24, 0, 1),
    row(8, "Q8_0", 32, 34, 0, 1),
    row(10, "Q2_K", 256, 84, 0, 1),
    row(11, "Q3_K", 256, 110, 0, 1),
    row(12, "Q4_K", 256, 144, 0, 1),
    row(13, "Q5_K", 256, 176, 0, 1),
    row(14, "Q6_K", 256, 210, 0, 1),
    row(16, "IQ2_XXS", 256, 66, 0, 1),
    row(17, "IQ2_XS", 256, 74, 0, 1),
    row(18, "IQ3_XXS", 256, 98, 0, 1),
    row(19, "IQ1_S", 256, 50, 0, 1),
    row(20, "IQ4_NL", 32, 18, 0, 1),
    row(21, "IQ3_S", 256, 110, 0, 1),
    row(22, "IQ2_S", 256, 82, 0, 1),
    row(23, "IQ4_XS", 256, 136, 0, 1),
    row(24, "I8", 1, 1, 0, 1),
    row(25, "I16", 1, 2, 0, 1),
    row(26, "I32", 1, 4, 0, 1),
    row(27, "I64", 1, 8, 0, 1),
    row(28, "F64", 1, 8, 0, 1),
    row(29, "IQ1_M", 256, 56, 0, 1),
    row(30, "BF16", 1, 2, 0, 1),
    row(31, "Q4_0_4_4", 32, 18, 0, 4),
    row(32, "Q4_0_4_8", 32, 18, 0, 4),
    row(33, "Q4_0_8_8", 32, 18, 0, 8),
    row(34, "TQ1_0", 256, 54, 0, 1),
    row(35, "TQ2_0", 256, 66, 0, 1),
    row(36, "I2_S", 128, 32, 0, 1),
    row(39, "MXFP4", 32, 17, 0, 1),
    row(40, "NVFP4", 64, 36, 0, 1),
    row(41, "Q1_0", 128, 18, 0, 1),
    row(42, "Q2_0", 64, 18, 0, 1),
    row(43, "F8_E4M3", 1, 1, 0, 1),
    row(133, "Q6_0", 32, 26, 0, 1),
    row(134, "IQ1_BN", 64, 13, 2, 1),
    row(135, "IQ2_BN", 64, 16, 4, 1),
    row(137, "IQ2_K", 256, 76, 0, 1),
    row(138, "IQ3_K", 256, 110, 0, 1),
    row(139, "IQ4_K", 256, 144, 0, 1),
    row(140, "IQ5_K", 256, 176, 0, 1),
    row(141, "IQ6_K", 256, 212, 0, 1),
    row(144, "IQ4_KS", 256, 136, 4, 1),
    row(145, "IQ2_KS", 256, 70, 2, 1),
    row(146, "IQ4_KSS", 256, 128, 4, 1),
    row(151, "Q8_KV", 32, 32, 8, 1),
    row(152, "IQ5_KS", 256, 168, 4, 1),
    row(153, "IQ2_KT", 256, 68, 4, 1),
    row(154, "IQ3_KT", 256, 100, 4, 1),
    row(155, "IQ4_KT", 256, 128, 4, 1),
    row(156, "IQ3_KS", 256, 102, 2, 1),
    row(157, "IQ2_KL", 256, 86, 2, 1),
    row(158, "IQ1_KT", 256, 56, 4, 1),
    row(202, "Q4_0_R8", 32, 18, 0, 8),
    row(206, "Q5_0_R4", 32, 22, 0, 4),
    row(208, "Q8_0_R8", 32, 34, 0, 8),
    row(210, "Q2_K_R4", 256, 84, 0, 4),
    row(211, "Q3_K_R4", 256, 110, 0, 4),
    row(212, "Q4_K_R4", 256, 144, 0, 4),
    row(213, "Q5_K_R4", 256, 176, 0, 4),
    row(214, "Q6_K_R4", 256, 210, 0, 4),
    row(216, "IQ2_XXS_R4", 256, 66, 0, 4),
    row(217, "IQ2_XS_R4", 256, 74, 0, 4),
    row(218, "IQ3_XXS_R4", 256, 98, 0, 4),
    row(219, "IQ1_S_R4", 32, 6, 2, 4),
    row(220, "IQ4_NL_R4", 32, 18, 0, 4),
    row(221, "IQ3_S_R4", 256, 110, 0, 4),
    row(222, "IQ2_S_R4", 256, 82, 0, 4),
    row(223, "IQ4_XS_R8", 256, 136, 0, 8),
    row(229, "IQ1_M_R4", 32, 7, 2, 4),
    row(230, "BF16_R16", 2, 4, 0, 16),
    row(233, "Q6_0_R4", 32, 26, 0, 4),
    row(335, "IQ2_BN_R4", 64, 16, 4, 4),
    row(337, "IQ2_K_R4", 256, 76, 0, 4),
    row(338, "IQ3_K_R4", 256, 110, 0, 4),
    row(339, "IQ4_K_R4", 256, 144, 0, 4),
    row(340, "IQ5_K_R4", 256, 176, 0, 4),
    row(344, "IQ4_KS_R4", 256, 136, 4, 4),
    row(352, "IQ5_KS_R4", 256, 168, 4, 4),
    row(353, "MXFP4_R8", 32, 17, 0, 8),
    row(397, "Q8_K_R16", 256, 258, 0, 16),
    row(398, "Q8_KV_R8", 32, 32, 4, 8),
    row(399, "Q8_K_R8", 256, 258, 0, 8),
];

impl WeightType {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        TYPES.iter()
    }

    pub fn by_id(id: u32) -> Option<&'static Self> {
        Self::all().find(|kind| kind.id == id)
    }

    /// Looks a type up by its name, in any case.
    pub fn by_name(name: &str) -> Option<&'static Self> {
        Self::all().find(|kind| kind.name.eq_ignore_ascii_case(name))
    }

    /// Bytes a row; for an interleaved type, a row's share of its group.
    pub fn row_bytes(&self, columns: usize) -> usize {
        self.row_header + columns / self.block * self.block_bytes
    }

    pub fn tensor_bytes(&self, rows: usize, columns: usize) -> usize {
        rows * self.row_bytes(columns) + if self.name == "I2_S" { 32 } else { 0 }
    }

    /// The factor that I2_S stores after a tensor's last row; 1 for every other type.
    pub fn tensor_scale(&self, tensor: &[u8]) -> f32 {
        match tensor.last_chunk::<32>() {
            Some(tail) if self.name == "I2_S" => bytemuck::pod_read_unaligned(&tail[..4]),
            _ => 1.0,
        }
    }
}

/// Consecutive stored rows of one tensor, starting with a whole interleaved group.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub kind: &'static WeightType,
    pub columns: usize,
    pub bytes: &'a [u8],
    /// Multiplies every decoded value.
    pub scale: f32,
}

impl Rows<'_> {
    /// Decodes one row into `out`, which is `columns` long.
    pub fn decode(&self, row: usize, out: &mut [f32]) {
        assert_eq!(self.kind.name, "F32", "no decoder");
        let stored = self.bytes[row * self.kind.row_bytes(self.columns)..].as_chunks::<4>().0;
        out.iter_mut().zip(stored).for_each(|(out, &bytes)| *out = f32::from_le_bytes(bytes) * self.scale);
    }
}
