"""Time the DP and DP-Adv steps beside Opacus and non-private training: `python -m bench`."""

import argparse
import dataclasses
import importlib.metadata
import json
import logging
from pathlib import Path

import cpuinfo
import torch

from bench import report
from bench.measure import ON_GPU, time_row
from bench.workloads import WORKLOADS

GPU_BATCHES = (64, 1024, 16384)
# On a CPU an attacked step of the other models takes too long to repeat.
CPU_ADVERSARIAL = {
    "paper-cnn": (64, 512),
    "tanh-cnn": (64, 512),
    "deep-tanh-cnn": (64,),
    "resnet-18": (64,),
    "grey-cnn": (200,),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batches", nargs="+", type=int, help="default: what suits the device")
    parser.add_argument("--steps", nargs="+", choices=["dp", "dp-adv"], default=["dp", "dp-adv"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of every side's model")
    parser.add_argument("--no-compile", action="store_true", help="leave out the baseline that takes minutes to build")
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each row, at least three rounds")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="default: %(default)s")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    torch.compiler.config.recompile_limit = 256  # past its limit, the compiled baseline would run uncompiled

    results = {
        "device": torch.cuda.get_device_name() if ON_GPU else cpuinfo.get_cpu_info()["brand_raw"],
        "threads": torch.get_num_threads(),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "opacus", "transformers")},
        "precision": options.precision,
        "compiled_baseline": not options.no_compile,
        "rows": [],
    }
    for name in options.models:
        workload = dataclasses.replace(WORKLOADS[name], bf16=options.precision == "bf16")
        for step in options.steps:
            if step == "dp-adv" and not workload.is_images:
                continue
            on_cpu = workload.cpu_batches if step == "dp" else CPU_ADVERSARIAL.get(name, ())
            for batch in options.batches or (GPU_BATCHES if ON_GPU else on_cpu):
                timings = time_row(workload, batch, step == "dp-adv", not options.no_compile, options.seconds)
                row = {"model": name, "held_out": workload.held_out, "step": step, "batch": batch}
                results["rows"].append(row | {"sides": [dataclasses.asdict(timing) for timing in timings]})
                (options.out / "steps.json").write_text(json.dumps(results) + "\n")
                print(*report.table(results["rows"])[0 if len(results["rows"]) == 1 else -1 :], sep="\n", flush=True)
    report.plot(results, options.out / "steps.png")


if __name__ == "__main__":
    main()
