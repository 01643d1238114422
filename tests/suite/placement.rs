//! Plans, judged against llama.cpp's placement. Nothing here opens a device.

use std::sync::LazyLock;

use gperplexity::backend::{Precision, cuda};
use gperplexity::commands::Model;
use gperplexity::placement::{self, Capacity, Plan, Rule, Settings, Shortfall, SplitMode, parse_tensor_split};
use gperplexity::program::{Batch, Op};

use crate::deepseek_r1;

static R1: LazyLock<Model> =
    LazyLock::new(|| Model::open(deepseek_r1::sparse_file().path(), &Default::default()).unwrap());

/// The CPU, and GPUs with these many GiB.
fn devices(gpus: &[usize]) -> Vec<Capacity> {
    let sizes = cuda::sizes(Precision::Auto);
    let device = |name, gib: usize, gpu| Capacity { name, bytes: gib << 30, gpu, sizes: sizes.clone() };
    let gpus = gpus.iter().enumerate().map(|(index, &gib)| device(format!("CUDA{index}"), gib, true));
    [device("CPU".into(), 64, false)].into_iter().chain(gpus).collect()
}

fn plan(settings: &Settings, gpus: &[usize]) -> anyhow::Result<Plan> {
    let samples = vec![Batch::chunk(&[1; 512], 256); 561];
    placement::plan(settings, &devices(gpus), &R1.file, R1.description.program.clone(), samples)
}

fn rules(text: &str) -> Settings {
    Settings { rules: Rule::parse_list(text).unwrap(), ..Settings::default() }
}

fn home<'a>(plan: &'a Plan, tensor: &str) -> &'a str {
    plan.summary.placement[tensor].as_str().unwrap()
}

/// Runs of layers on one device, the head counting as a layer.
fn layer_runs(plan: &Plan) -> String {
    let layers = (0..deepseek_r1::LAYERS).map(|layer| home(plan, &format!("blk.{layer}.attn_norm.weight")));
    let homes: Vec<_> = layers.chain([home(plan, "output.weight")]).collect();
    homes.chunk_by(|a, b| a == b).map(|run| format!("{}x{}", run.len(), run[0])).collect::<Vec<_>>().join(" ")
}

/// The index among the devices of the one that multiplies a tensor.
fn runner(plan: &Plan, tensor: &str) -> usize {
    let uses = |op: &Op| op.matrices().iter().any(|matrix| matrix.tensor.name == tensor);
    plan.device_of(0, plan.program.steps.iter().position(|step| uses(&step.op)).unwrap())
}

#[test]
fn the_published_command_gets_llama_cpps_plan() {
    let tensor_split = parse_tensor_split(deepseek_r1::SPLIT).unwrap();
    let settings = Settings { gpu_layers: Some(999), tensor_split, ..rules(&deepseek_r1::rules().join(", ")) };
    let plan = plan(&settings, &[24; 16]).unwrap();
    // From the published log.
    let counts = [4, 4, 4, 4, 4, 4, 4, 3, 4, 4, 4, 4, 4, 4, 4, 3];
    let expected: Vec<_> = counts.iter().enumerate().map(|(card, count)| format!("{count}xCUDA{card}")).collect();
    assert_eq!(layer_runs(&plan), expected.join(" "));
    assert_eq!(home(&plan, "token_embd.weight"), "CPU");
    for (card, layers) in deepseek_r1::expert_layers().into_iter().enumerate() {
        assert_eq!(plan.summary.rules[card].tensors, 3 * layers.len());
        for name in
            layers.flat_map(|layer| ["gate", "up", "down"].map(|part| format!("blk.{layer}.ffn_{part}_exps.weight")))
        {
            assert_eq!((home(&plan, &name), runner(&plan, &name)), (&*format!("CUDA{card}"), card + 1));
        }
    }
    assert!(plan.summary.warnings.is_empty());
    assert!(plan.summary.devices.iter().all(|device| device.allocated_bytes <= device.capacity_bytes));
    assert_eq!(plan.summary.devices.iter().map(|device| device.tensor_bytes).sum::<usize>(), R1.size());
}

#[test]
fn layers_follow_ngl_ts_dev_and_sm() {
    let split = |gpu_layers, text| Settings {
        gpu_layers: Some(gpu_layers),
        tensor_split: parse_tensor_split(text).unwrap(),
        ..Settings::default()
    };
    let chosen = Some(vec!["CUDA2".to_owned(), "CUDA0".to_owned()]);
    let alone = |main_gpu| Settings { split_mode: Some(SplitMode::None), main_gpu, ..split(99, "1,1,1") };
    let cases = [
        (split(99, "1,1"), "31xCUDA0 31xCUDA1"),
        (split(20, "3//1"), "42xCPU 15xCUDA0 5xCUDA1"),
        (split(61, "0,1,0,7"), "1xCPU 61xCUDA1"),
        (split(1, "1,1"), "61xCPU 1xCUDA0"),
        (split(0, "1,1"), "62xCPU"),
        (split(60, "0"), "2xCPU 15xCUDA0 15xCUDA1 30xCUDA2"),
        (Settings { devices: chosen.clone(), ..split(4, "3,1") }, "58xCPU 3xCUDA2 1xCUDA0"),
        (Settings { devices: chosen, ..alone(1) }, "62xCUDA0"),
        (alone(-1), "62xCPU"),
    ];
    for (settings, expected) in cases {
        assert_eq!(layer_runs(&plan(&settings, &[400, 400, 800]).unwrap()), expected, "{settings:?}");
    }
}

#[test]
fn each_product_runs_where_its_weights_are() {
    let mut settings = rules(r"blk\.5\.ffn_gate_exps=CUDA1, blk\.5\.ffn_up_exps=CUDA2,blk\.5\.ffn_down_exps=CUDA3");
    settings.rules.push(Rule::cpu_moe(Some(60)));
    let parts = |layer| ["gate", "up", "down"].map(|part| format!("blk.{layer}.ffn_{part}_exps.weight"));
    let offloaded = plan(&settings, &[24; 4]).unwrap();
    assert_eq!(parts(5).map(|name| runner(&offloaded, &name)), [2, 3, 4]);
    assert_eq!(parts(59).map(|name| (home(&offloaded, &name), runner(&offloaded, &name))), [("CPU", 4); 3]);
    assert_eq!(parts(60).map(|name| home(&offloaded, &name)), ["CUDA3"; 3]);
    assert_eq!(home(&offloaded, "blk.59.ffn_up_shexp.weight"), "CUDA3");
    let on_host = plan(&Settings { no_op_offload: true, ..settings }, &[24; 4]).unwrap();
    assert_eq!(parts(59).map(|name| runner(&on_host, &name)), [placement::CPU; 3]);
}

#[test]
fn without_flags_weights_stay_if_they_fit_and_stream_otherwise() {
    let streamed = plan(&Settings::default(), &[24; 16]).unwrap();
    assert_eq!((home(&streamed, "output.weight"), streamed.summary.waves, streamed.devices().count()), ("CPU", 16, 16));
    let resident = plan(&Settings::default(), &[400, 400, 1]).unwrap();
    assert_eq!(home(&resident, "output.weight"), "CUDA0,CUDA1");
    assert!(resident.summary.notes[0].starts_with("CUDA2 is left out"));
    let row = plan(&Settings { split_mode: Some(SplitMode::Row), ..Settings::default() }, &[24; 2]).unwrap();
    assert!(row.summary.notes[0].contains("-sm row") && row.summary.notes[0].contains("takes a share"));
}

#[test]
fn rules_explain_themselves() {
    let cases = [
        ("nosuch=CPU", "no tensor's name matches"),
        (r"blk\.3\.ffn_up_exps=CUDA0", "the earlier rule 'blk.1.*attn_q_a.w|exps=CPU'"),
        ("ATTN_OUTPUT=CPU", "case-sensitive"),
        (r"blk\\.3\\.attn=CPU", "doubled"),
        (r"blk\.61\.attn=CPU", "the model has 61"),
        ("attn_norm =CPU", "space"),
    ];
    for (rule, reason) in cases {
        let summary = plan(&rules(&format!("blk.1.*attn_q_a.w|exps=CPU,{rule}")), &[80]).unwrap().summary;
        assert_eq!((summary.rules[0].tensors, summary.rules[1].tensors), (11 + 3 * 58, 0));
        assert!(summary.warnings.len() == 1 && summary.warnings[0].contains(reason), "{:?}", summary.warnings);
    }
    let summary = plan(&rules(r"blk.1(?!5).*attn_q_b=CPU"), &[400]).unwrap().summary.to_string();
    assert!(summary.contains("took 10 tensors, 295.31 MiB, in layers 1, 10-14, 16-19"), "{summary}");
}

#[test]
fn bad_flags_are_errors() {
    for text in ["", "exps", "(=CPU", r"blk\.\d{1,2}=CPU", &format!("{}=CPU", "a".repeat(1 << 17))] {
        assert!(Rule::parse_list(text).is_err(), "{text}");
    }
    for text in ["", "1,x", "-1,1", "nan", "inf,1"] {
        assert!(parse_tensor_split(text).is_err(), "{text}");
    }
    let error = |settings: Settings| format!("{:#}", plan(&settings, &[24; 2]).err().unwrap());
    assert!(error(rules("exps=cuda0")).contains("the devices are CPU, CUDA0, CUDA1"));
    assert!(
        error(Settings { devices: Some(vec!["CUDA2".into()]), ..Settings::default() }).contains("no device \"CUDA2\"")
    );
    assert!(
        error(Settings { split_mode: Some(SplitMode::None), main_gpu: 2, ..Settings::default() })
            .contains("--main-gpu")
    );
}

#[test]
fn a_plan_that_cannot_fit_names_the_device_the_shortfall_and_a_way_out() {
    let error = plan(&rules(r"blk\.([4-9])\.ffn=CUDA3,exps=CPU"), &[24; 4]).err().unwrap();
    let shortfall: &Shortfall = error.downcast_ref().unwrap();
    let missing = placement::bytes(shortfall.weights + shortfall.working - (24 << 30));
    assert!(error.to_string().starts_with(&format!("CUDA3 is {missing} short")), "{error}");
    assert!(error.to_string().contains("streamed"), "{error}");
}
