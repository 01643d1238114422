//! Types that store each value by itself.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scalar {
    F64,
    F32,
    F16,
    BF16,
    F8,
    I8,
    I16,
    I32,
    I64,
}

impl Scalar {
    pub fn bytes(self) -> usize {
        match self {
            Self::F8 | Self::I8 => 1,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Converts as many values as both slices hold. Inlined, so that it takes its caller's instruction set.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
            for (out, &value) in out.iter_mut().zip(bytes.as_chunks().0) {
                *out = convert(value);
            }
        }
        match self {
            Self::F64 => each(bytes, out, |value| f64::from_le_bytes(value) as f32),
            Self::F32 => each(bytes, out, f32::from_le_bytes),
            Self::F16 => each(bytes, out, |value| half_to_f32(u16::from_le_bytes(value))),
            Self::BF16 => each(bytes, out, |value| f32::from_bits(u32::from(u16::from_le_bytes(value)) << 16)),
            Self::F8 => each(bytes, out, |[value]| e4m3_to_f32(value)),
            Self::I8 => each(bytes, out, |value| i8::from_le_bytes(value).into()),
            Self::I16 => each(bytes, out, |value| i16::from_le_bytes(value).into()),
            Self::I32 => each(bytes, out, |value| i32::from_le_bytes(value) as f32),
            Self::I64 => each(bytes, out, |value| i64::from_le_bytes(value) as f32),
        }
    }

    /// The value at the start of `bytes`.
    pub fn read(self, bytes: &[u8]) -> f32 {
        let mut value = [0.0];
        self.decode(&bytes[..self.bytes()], &mut value);
        value[0]
    }

    /// The same conversion as a CUDA expression of the u64 `bits`, whose higher bytes may hold anything.
    pub fn cuda(self) -> &'static str {
        match self {
            Self::F64 => {
                "[](u64 raw) { union { u64 raw; double value; } both = {raw}; return (float)both.value; }(bits)"
            }
            Self::F32 => "__uint_as_float((u32)bits)",
            Self::F16 => "f16_to_f32((u16)bits)",
            Self::BF16 => "__uint_as_float((u32)bits << 16)",
            Self::F8 => {
                "(bits & 127) == 127 ? __uint_as_float(0x7fc00000) \
                 : 256.0f * f16_to_f32((u16)((bits & 128) << 8 | (bits & 127) << 7))"
            }
            Self::I8 => "(float)(signed char)bits",
            Self::I16 => "(float)(short)bits",
            Self::I32 => "(float)(int)bits",
            Self::I64 => "(float)(long long)bits",
        }
    }
}

/// Without branches, so that loops over it vectorise, which those over `half`'s conversion do not.
#[inline(always)]
pub(super) fn half_to_f32(half: u16) -> f32 {
    let (sign, magnitude) = (u32::from(half & 0x8000) << 16, i32::from(half & 0x7fff));
    let normal = (magnitude << 13) + if magnitude < 0x7c00 { 112 << 23 } else { 224 << 23 };
    let subnormal = magnitude as f32 / (1 << 24) as f32;
    f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal as u32 })
}

/// E4M3 is a half float with a shorter exponent, whose bias is 8 less. It has no infinity, and one NaN of each sign.
#[inline(always)]
pub(super) fn e4m3_to_f32(byte: u8) -> f32 {
    let value = 256.0 * half_to_f32(u16::from(byte & 128) << 8 | u16::from(byte & 127) << 7);
    if byte & 127 == 127 { f32::NAN } else { value }
}
