//! The pre-tokenizers by name, as llama.cpp applies them. That is not always a model's published pattern.
//!
//! The `tokenizers` crate recognises the common patterns by their exact spelling, and splits those with SIMD.

use anyhow::{Context, Result};

pub(super) struct Family {
    names: &'static str,
    /// Each in turn cuts every piece into its matches and the gaps between them.
    patterns: &'static [&'static str],
    /// A word that is a token is not merged.
    pub whole: bool,
    /// BOS is added unless the file says otherwise.
    pub bos: bool,
}

const fn plain(names: &'static str, patterns: &'static [&'static str]) -> Family {
    Family { names, patterns, whole: false, bos: false }
}

const FAMILIES: &[Family] = &[
    plain("qwen2 deepseek-r1-qwen megrez", &[QWEN2]),
    plain("qwen35", &[QWEN35]),
    Family { whole: true, bos: true, ..plain("llama-bpe llama3 llama-v3 falcon3 lfm2", &[LLAMA3]) },
    Family { whole: true, ..plain("glm4 glm5", &[LLAMA3]) },
    plain("chatglm-bpe smaug-bpe dbrx", &[LLAMA3]),
    plain("deepseek-v3 joyai-llm hunyuan-dense", &[r"\p{N}{1,3}", KANA, DEEPSEEK3]),
    plain("deepseek-llm", &[r"[\r\n]", CASED, PUNCTUATION, r"\s+$", CJK, r"\p{N}+"]),
    plain("deepseek-coder", &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, r"\p{N}"]),
    plain("kimi-k2", &[KIMI]),
    Family { whole: true, bos: true, ..plain("tekken pixtral", &[TEKKEN]) },
    plain("gpt-4o llama4 kanana2", &[GPT4O]),
    plain("smollm starcoder refact command-r", &[r"\p{N}", GPT2]),
    plain("gpt-2 gigachat mpt olmo", &[GPT2]),
    plain("default", &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
];

impl Family {
    pub fn named(name: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| family.names.split(' ').any(|known| known == name)).with_context(|| {
            let known: Vec<_> = FAMILIES.iter().flat_map(|family| family.names.split(' ')).collect();
            format!(
                "unknown pre-tokenizer {name:?}. If the model splits text as a known one does, name that with \
                 --override-kv tokenizer.ggml.pre=str:NAME. Known: {}",
                known.join(", ")
            )
        })
    }

    pub fn patterns(&self) -> impl Iterator<Item = String> {
        let expand =
            |pattern: &&str| PARTS.iter().fold(pattern.to_string(), |text, (name, part)| text.replace(name, part));
        self.patterns.iter().map(expand)
    }
}

/// What names in braces stand for. Only ASCII letters have a case here; any other is both upper and lower.
const PARTS: [(&str, &str); 4] = [
    ("{CONTRACTION}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"),
    ("{UPPER}", r"[[^\P{L}a-z]\p{M}]"),
    ("{LOWER}", r"[[^\P{L}A-Z]\p{M}]"),
    (
        "{HAN}",
        r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}\x{2F800}-\x{2FA1F}",
    ),
];

const LLAMA3: &str =
    r"{CONTRACTION}|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"{CONTRACTION}|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str =
    r"{CONTRACTION}|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DEEPSEEK3: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"##,
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const KIMI: &str = concat!(
    r"[{HAN}]+|[^\r\n\p{L}\p{N}]?[^\P{L}{HAN}]+{CONTRACTION}?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
    r"|\s+(?!\S)|\s+"
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?{UPPER}*{LOWER}+|[^\r\n\p{L}\p{N}]?{UPPER}+{LOWER}*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?{UPPER}*{LOWER}+{CONTRACTION}?|[^\r\n\p{L}\p{N}]?{UPPER}+{LOWER}*{CONTRACTION}?|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const KANA: &str = r"[一-龥぀-ゟ゠-ヿ]+";
const CJK: &str = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}--\s]+";
const PUNCTUATION: &str = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+";
const CASED: &str = concat!(
    r"\s?[A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}",
    r"\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}",
    r"\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}",
    r"\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}",
    r"\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}",
    r"\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}",
    r"\x{2124}\x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}",
    r"\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}",
    r"\x{A680}-\x{A69B}\x{A722}-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}",
    r"\x{FB13}-\x{FB17}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}",
    r"\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+",
);
