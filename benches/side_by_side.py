#!/usr/bin/env python3
"""Times gperplexity and any llama-perplexity binaries on the same files, whole process, and prints a Markdown table.

    side_by_side.py cpu -f wiki.test.raw --peer 'llama.cpp=llama.cpp/build/bin/llama-perplexity -b 512'
    side_by_side.py gpu -f wiki.test.raw --peer 'llama.cpp=llama-perplexity -ngl 999 -b 2048 -ub 2048'
    side_by_side.py model.gguf -f wiki.test.raw --flags '--chunks 16' --peer ...

`cpu` and `gpu` are the tables of docs/performance.md. Their models are written to --models if they are not there.
"""
import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Row(NamedTuple):
    name: str
    recipe: str  # the arguments of tools/bench_model.py, or a quant of SmolLM2
    flags: str = ""


class Result(NamedTuple):
    seconds: float
    perplexity: str


TABLES = {
    "cpu": [
        Row("bench-qwen35moe-8", "qwen35moe --layers 8", "--chunks 16 -ngl 0"),
        Row("bench-lfm2moe-12", "lfm2moe --layers 12", "--chunks 16 -ngl 0"),
        Row("bench-deepseek2-iqk-2", "deepseek2-iqk --layers 2 --dense 1", "--chunks 8 -ngl 0"),
        Row("smollm2-Q8_0", "Q8_0", "--chunks 16 -ngl 0"),
        Row("smollm2-Q4_K_M", "Q4_K_M", "--chunks 16 -ngl 0"),
    ],
    "gpu": [Row(f"bench-{name}", name) for name in ("qwen35moe", "lfm2moe", "deepseek2", "deepseek2-iqk")],
}


def write_model(row: Row, path: Path, ours: str, tokenizer: str | None) -> None:
    partial = path.with_suffix(".partial")
    if row.name.startswith("bench-"):
        extra = ["--tokenizer", tokenizer] if tokenizer else []
        subprocess.run([sys.executable, ROOT / "tools/bench_model.py", *row.recipe.split(), partial, *extra], check=True, stdout=sys.stderr)
    else:
        with tempfile.NamedTemporaryFile(dir=path.parent) as base:
            subprocess.run([sys.executable, ROOT / "tools/smollm2_gguf.py", base.name], check=True)
            subprocess.run([ours, "quantize", base.name, partial, row.recipe], check=True, stdout=sys.stderr)
    partial.rename(path)


def timed(command: list[str], model: Path) -> Result | None:
    """None if the program gives no result, as a peer does for a file that it cannot load."""
    with model.open("rb", buffering=0) as cached:
        while cached.read(1 << 24):
            pass
    with tempfile.TemporaryDirectory() as folder:  # some peers write a log where they run
        start = time.perf_counter()
        run = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        seconds = time.perf_counter() - start
    found = re.search(r"Final estimate: .* = (\d[\d.]*) \+/-", run.stdout)
    print(f"{seconds:8.2f} s  {found[1] if found else 'no result'}  {shlex.join(command)}", file=sys.stderr)
    return Result(seconds, found[1]) if found and run.returncode == 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", help="cpu, gpu, the name of a row of those tables, or a model")
    parser.add_argument("-f", dest="text", type=Path, required=True)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="a program with its own flags")
    parser.add_argument("--flags", default="", help="for every program")
    parser.add_argument("--ours", help="a built gperplexity; by default one is built")
    parser.add_argument("--models", type=Path, default=ROOT / "target/models")
    parser.add_argument("--tokenizer", help="a copy of SmolLM2's tokenizer.json, for a machine with no network")
    parser.add_argument("--runs", type=int, default=3, help="of each program, in turn; the fastest counts")
    args = parser.parse_args()
    if not args.ours:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    ours = str(Path(args.ours or ROOT / "target/release/gperplexity").resolve())
    programs = {"gperplexity": [ours]}
    for name, _, command in (peer.partition("=") for peer in args.peer):
        program, *flags = shlex.split(command)
        programs[name] = [str(Path(program).resolve()) if "/" in program else program, *flags]

    known = TABLES | {row.name: [row] for table in TABLES.values() for row in table}
    print("| Model | " + " | ".join(programs) + " | Ratio to the fastest peer |\n" + "| --- " * (len(programs) + 2) + "|")
    for row in (row for what in args.what for row in known.get(what, [Row(what, "")])):
        model = (args.models / f"{row.name}.gguf" if row.recipe else Path(row.name)).resolve()
        if row.recipe and not model.exists():
            model.parent.mkdir(parents=True, exist_ok=True)
            write_model(row, model, ours, args.tokenizer)
        flags = ["-m", str(model), "-f", str(args.text.resolve()), *shlex.split(f"{row.flags} {args.flags}")]
        rounds = [[timed(command + flags, model) for command in programs.values()] for _ in range(args.runs)]
        own, *peers = [min(filter(None, results), default=None) for results in zip(*rounds)]
        if own is None:
            sys.exit(f"gperplexity gave no result for {model}")
        fastest = min(filter(None, peers), default=None)
        cells = [f"{result.seconds:.2f} s (PPL {result.perplexity})" if result else "no result" for result in (own, *peers)]
        print(f"| {row.name} | {' | '.join(cells)} | {f'{fastest.seconds / own.seconds:.2f}' if fastest else ''} |", flush=True)


if __name__ == "__main__":
    main()
