"""The kernels that take the most of our DP step's time: `python -m bench.kernel_times MODEL BATCH`."""

import argparse
from dataclasses import replace

from torch.profiler import profile

from bench import sides
from bench.measure import ON_GPU, prepared, seconds
from bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernel_times", description=__doc__)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("batch", type=int)
    options = parser.parse_args()
    workload = replace(WORKLOADS[options.model], bf16=ON_GPU)
    side = sides.Side("", sides.trainer if workload.is_images else sides.functional)
    step = prepared(side, workload, options.batch)
    print(f"a step takes {1e3 * min(seconds(step) for _ in range(6)):.1f} ms")
    with profile() as profiled:
        seconds(step)
    order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    print(profiled.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=80))


if __name__ == "__main__":
    main()
