//! Every flag of llama.cpp's and ik_llama.cpp's `llama-perplexity`, old spellings included, and our own.
//!
//! Parsing, the help, suggestions and completions all come from this table. A flag that would change the result either
//! works or is refused; only the others may be ignored.

use super::flag::{Flag, Group, Takes, ignored, input, refused, report, switch, value};

/// What every command takes.
pub const COMMON: Group = Group {
    heading: "Output",
    flags: &[
        report("--json", "Write the results as JSON, also when the run fails; - is stdout").prominent(),
        switch("-v --verbose --log-verbose", "Log more"),
        switch("--log-disable", "Print only results and errors"),
        report("--log-file", "Also write results and logs to this file").env("LLAMA_LOG_FILE LLAMA_ARG_LOG_FILE"),
        switch("--no-ranks", "Under mpirun or srun, do the whole job in each process"),
        switch("--profile", "Log the time of each phase and operation, with its rate beside the machine's peak"),
    ],
};

/// Where the one model of a command comes from.
pub const SOURCE: Group = Group {
    heading: "Model",
    flags: &[
        input("-m --model", "The GGUF file, or any of its shards").env("LLAMA_ARG_MODEL").prominent(),
        value("-hf -hfr --hf-repo", "REPO[:QUANT]", "Download the model from Hugging Face")
            .env("LLAMA_ARG_HF_REPO")
            .prominent(),
        value("-hff --hf-file", "NAME", "The file to take from that repository").env("LLAMA_ARG_HF_FILE"),
        value("-hft --hf-token", "TOKEN", "The access token for it").env("HF_TOKEN"),
        switch("--offline", "Use only what has been downloaded before")
            .env("LLAMA_OFFLINE LLAMA_ARG_OFFLINE HF_HUB_OFFLINE"),
        refused("-mu --model-url", "download the file and pass it with -m, or use -hf").env("LLAMA_ARG_MODEL_URL"),
        refused("--docker-repo", "download the file and pass it with -m, or use -hf").env("LLAMA_ARG_DOCKER_REPO"),
        refused("--shard --ple", "put every shard in the folder of the one that -m names").env("LLAMA_ARG_SHARD"),
    ],
};

/// What changes a model's arithmetic.
pub const MODEL: Group = Group {
    heading: "Model",
    flags: &[
        value("-okv --override-kv", "KEY=TYPE:VALUE,...", "Replace metadata; TYPE is int, float, bool or str"),
        value("-ctk --cache-type-k", "TYPE", "Round keys as a cache of this type would, such as f16 or q8_0")
            .env("LLAMA_ARG_CACHE_TYPE_K"),
        value("-ctv --cache-type-v", "TYPE", "The same for values").env("LLAMA_ARG_CACHE_TYPE_V"),
        switch("--no-cache-rotation", "Round to block types without llama.cpp's rotation")
            .env("LLAMA_ATTN_ROT_DISABLE"),
        value("--rope-scaling", "KIND", "none, linear or yarn").env("LLAMA_ARG_ROPE_SCALING_TYPE"),
        value("--rope-scale", "N", "Stretch the context by this factor").env("LLAMA_ARG_ROPE_SCALE"),
        value("--rope-freq-base", "N", "RoPE's base frequency").env("LLAMA_ARG_ROPE_FREQ_BASE"),
        value("--rope-freq-scale", "N", "The inverse of --rope-scale").env("LLAMA_ARG_ROPE_FREQ_SCALE"),
        value("--yarn-orig-ctx", "N", "YaRN: the context of training").env("LLAMA_ARG_YARN_ORIG_CTX"),
        value("--yarn-ext-factor", "N", "YaRN: the share of extrapolation").env("LLAMA_ARG_YARN_EXT_FACTOR"),
        value("--yarn-attn-factor", "N", "YaRN: the factor on magnitudes").env("LLAMA_ARG_YARN_ATTN_FACTOR"),
        value("--yarn-beta-fast", "N", "YaRN: where the ramp starts").env("LLAMA_ARG_YARN_BETA_FAST"),
        value("--yarn-beta-slow", "N", "YaRN: where the ramp ends").env("LLAMA_ARG_YARN_BETA_SLOW"),
        value("-ser --smart-expert-reduction", "N,T", "Keep N experts, and others that score T times the best"),
        refused("--lora --lora-scaled", "merge the adapter into the model first"),
        refused("--control-vector --control-vector-scaled --control-vector-layer-range", "score without the vector"),
        refused("-ctk-first --cache-type-k-first -ctk-last --cache-type-k-last", "-ctk sets the type of all layers"),
        refused("-ctv-first --cache-type-v-first -ctv-last --cache-type-v-last", "-ctv sets the type of all layers"),
        refused("-khad --k-cache-hadamard", CACHE_ROTATION).env("LLAMA_ARG_K_CACHE_HADAMARD"),
        refused("-vhad --v-cache-hadamard", CACHE_ROTATION).env("LLAMA_ARG_V_CACHE_HADAMARD"),
        refused("-dsa --dsa -dsatk --dsa-top-k -ictk --indexer-cache-type-k", "attention here is never sparse"),
        refused("--attention", "attention here is always causal"),
    ],
};

const CACHE_ROTATION: &str = "-ctk and -ctv rotate where llama.cpp does";

pub const TEXT: Group = Group {
    heading: "Text",
    flags: &[
        input("-f --file", "The text; CRLF, a byte order mark and UTF-16 give the clean file's result").prominent(),
        input("-bf --binary-file", "The text, byte for byte"),
        value("-p --prompt", "TEXT", "The text itself"),
        switch("-e --escape", r"Expand \n, \t, \xNN and the like in the text"),
        switch("--no-escape", "Leave them as they are, which is the default"),
        switch("--parse-special", "Read control tokens such as <|im_end|> as tokens"),
        value("-c --ctx-size", "N", "Tokens in a chunk [default: 512]").env("LLAMA_ARG_CTX_SIZE").prominent(),
        value("--chunks", "N", "Use at most this many chunks").prominent(),
        value("--first-chunk", "N", "Start at this chunk, counted from 1"),
    ],
};

pub const THREADS: Flag =
    value("-t --threads", "N", "CPU threads [default: all cores]").env("LLAMA_ARG_THREADS").prominent();

pub const DEVICES: Group = Group {
    heading: "Devices",
    flags: &[
        THREADS,
        value("-tb --threads-batch", "N", "CPU threads; this wins over -t"),
        value("--precision", "KIND", "The arithmetic: auto, bf16, f16, fine or f32").prominent(),
        value("-ngl --gpu-layers --n-gpu-layers", "N", "Layers stored on GPUs: a number, auto or all; 0 is CPU only")
            .env("LLAMA_ARG_N_GPU_LAYERS")
            .prominent(),
        value("-ts --tensor-split", "A,B,...", "Each GPU's share of the layers").env("LLAMA_ARG_TENSOR_SPLIT"),
        value("-ot --override-tensor", "PATTERN=DEVICE,...", "Store matching tensors on a device; the first rule wins")
            .env("LLAMA_ARG_OVERRIDE_TENSOR")
            .prominent(),
        switch("-cmoe --cpu-moe", "Store all experts in host memory").env("LLAMA_ARG_CPU_MOE"),
        value("-ncmoe --n-cpu-moe", "N", "The same for the first N layers").env("LLAMA_ARG_N_CPU_MOE"),
        value("-ncffn --n-cpu-ffn", "N", "The same for their dense feed-forward weights").env("LLAMA_ARG_N_CPU_FFN"),
        value("-sm --split-mode", "MODE", "layer, or none for one GPU; row, tensor, graph and attn run as layer")
            .env("LLAMA_ARG_SPLIT_MODE"),
        value("-mg --main-gpu", "N", "The GPU for -sm none").env("LLAMA_ARG_MAIN_GPU"),
        value("-dev --device", "A,B,...", "The GPUs to use, or none").env("LLAMA_ARG_DEVICE"),
        switch("--no-op-offload", "Compute on the CPU with weights that are stored there"),
        switch("--op-offload", "Stream them to a GPU, which is the default"),
        value("--virtual-devices", "N[:MiB]", "Try a plan on N devices carried by the real GPU or the CPU"),
        switch("--verify", "Have the CPU do a sample of each device's work again, to find a card that is wrong"),
        refused("--rpc", "a model larger than the local GPUs streams through them").env("LLAMA_ARG_RPC"),
    ],
};

pub const PERPLEXITY: Group = Group {
    heading: "Perplexity",
    flags: &[
        value("--ppl-stride", "N", "Score the last N tokens of windows that start N apart"),
        value("--ppl-output-type", "N", "1 prints a line for each chunk"),
        report("--per-token", "Write each scored token's loss as CSV"),
        switch("--keep-going", "After a NaN, score all other chunks and list the bad ones; the status is still 3"),
        report("--trace", "Write each layer's ranges and each expert's token count, as JSON"),
        switch("-dr --dry-run", "Print what each device would hold, from the header alone").prominent(),
        switch("--list-devices", "Print the devices and their memory"),
        value("--kl-divergence-base --save-all-logits", "FILE", "Write llama.cpp's file of logits; see also `compare`"),
        switch("--kl-divergence", "Read that file instead, and measure the KL divergence from it"),
        switch("--overwrite", "Let --kl-divergence-base replace an existing file"),
    ],
};

pub const TASKS: Group = Group {
    heading: "Tasks",
    flags: &[
        switch("--hellaswag", "Score the HellaSwag tasks in -f"),
        value("--hellaswag-tasks", "N", "How many [default: 400]"),
        switch("--winogrande", "Score the Winogrande tasks in -f"),
        value("--winogrande-tasks", "N", "How many [default: all]"),
        switch("--multiple-choice", "Score the multiple-choice tasks in -bf"),
        value("--multiple-choice-tasks", "N", "How many [default: all]"),
    ],
};

const ON_OR_OFF: Takes = Takes::OneOf(&["on", "off", "auto", "1", "0", "-1", "true", "false", "enabled", "disabled"]);

/// What only tunes the other programs' engines.
pub const WITHOUT_EFFECT: Group = Group {
    heading: "Accepted without effect",
    flags: &[
        // Kernels, and their rounding.
        ignored("-fa --flash-attn", ON_OR_OFF),
        ignored("-no-fa --no-flash-attn -fmoe --fused-moe -no-fmoe --no-fused-moe", Takes::Nothing),
        ignored("-no-fug --no-fused-up-gate -no-mmad --no-fused-mul-multiadd -rcache --rope-cache", Takes::Nothing),
        ignored("-mqkv --merge-qkv -muge --merge-up-gate-experts", Takes::Nothing),
        ignored("-smf16 --split-mode-f16 -smf32 --split-mode-f32", Takes::Nothing),
        ignored("-rtr --run-time-repack --repack -nr --no-repack", Takes::Nothing),
        ignored("-mla --mla-use -grt --graph-reduce-type -gap --graph-attn-precision", Takes::Value),
        ignored("-cuda --cuda-params -fdn --fused-delta-net", Takes::Value),
        // The metadata decides whether experts are chosen in groups.
        ignored("-ger --grouped-expert-routing", Takes::Nothing),
        // Batches and caches.
        ignored("-b --batch-size -ub --ubatch-size", Takes::Value),
        ignored("-amb --attention-max-batch -np --parallel -dt --defrag-thold", Takes::Value),
        ignored("-kvo --kv-offload -nkvo --no-kv-offload -kvu --kv-unified -no-kvu --no-kv-unified", Takes::Nothing),
        ignored(
            "--swa-full --context-shift --no-context-shift --warmup --no-warmup -wb --warmup-batch",
            Takes::Nothing,
        ),
        // Fitting and scheduling.
        ignored("-fit --fit", ON_OR_OFF),
        ignored("-fitt --fit-target -fitc --fit-ctx --fit-margin -gfm --gpu-fit-margin --max-gpu", Takes::Value),
        ignored("-op --offload-policy -mea --max-extra-alloc -wgt --worst-graph-tokens", Takes::Value),
        ignored("--moe-cache-mib --moe-cache-cpu-share", Takes::Value),
        ignored("--no-host -no-ooae --no-offload-only-active-experts -sas --scheduler-async", Takes::Nothing),
        ignored("-gr --graph-reuse -no-gr --no-graph-reuse -smgs --split-mode-graph-scheduling", Takes::Nothing),
        ignored("--numa -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll", Takes::Value),
        ignored(
            "-Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch",
            Takes::Value,
        ),
        // Loading. Weights are always checked.
        ignored("--mmap --no-mmap --mlock -dio --direct-io -ndio --no-direct-io", Takes::Nothing),
        ignored("-thp --transparent-huge-pages --defer-experts --prefetch-experts", Takes::Nothing),
        ignored("-lm --load-mode -lzm --lazy-mode --prefetch-experts-threads", Takes::Value),
        ignored("--check-tensors -vq --validate-quants", Takes::Nothing),
        // Logs.
        ignored("-lv --verbosity --log-verbosity -ld --logdir", Takes::Value),
        ignored("--log-colors", ON_OR_OFF),
        ignored("--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --perf --no-perf", Takes::Nothing),
        ignored("--log-jsonl --no-log-jsonl --minilog --verbose-prompt -co --color", Takes::Nothing),
        // Sampling and serving.
        ignored("-s --seed --temp --temperature --top-k --top-p --min-p --repeat-penalty", Takes::Value),
        ignored("--repeat-last-n --presence-penalty --frequency-penalty --samplers --keep", Takes::Value),
        ignored("-n --predict --n-predict -a --alias --host --port -lcd --lookup-cache-dynamic", Takes::Value),
        ignored("--sampler-seq --sampling-seq --top-nsigma --top-n-sigma --typical --typical-p --tfs", Takes::Value),
        ignored("--xtc-probability --xtc-threshold --adaptive-target --adaptive-decay -l --logit-bias", Takes::Value),
        ignored("--dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n", Takes::Value),
        ignored("--dry-sequence-breaker --dynatemp-range --dynatemp-exp", Takes::Value),
        ignored("--mirostat --mirostat-lr --mirostat-ent --grammar --grammar-file", Takes::Value),
        ignored("-j --json-schema -jf --json-schema-file --chat-template --chat-template-file", Takes::Value),
        ignored("-ctkd --cache-type-k-draft --spec-draft-type-k -mm --mmproj", Takes::Value),
        ignored("-ctvd --cache-type-v-draft --spec-draft-type-v", Takes::Value),
        ignored("-bs --backend-sampling -cb --cont-batching -nocb --no-cont-batching --no-mmproj", Takes::Nothing),
        ignored("--jinja --perplexity --all-logits --ignore-eos", Takes::Nothing),
    ],
};
