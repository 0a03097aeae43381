"""The worker for timed cases: ordinary PyTorch programs. Each workload returns the function for one step."""

import json
import random
import statistics
import sys
import time

import numpy
import torch


def _matrix(size):
    return torch.randn(size, size, device="cuda", dtype=torch.bfloat16) / size**0.5


def _matmuls(size, count):
    left, out = _matrix(size), _matrix(size)
    return lambda: [torch.mm(left, left, out=out) for _ in range(count)]


def captured(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    return lambda keep_tensors_alive=step: graph.replay()


def _additions(size, count):
    values = torch.rand(size, device="cuda")
    return lambda: [values.add_(1) for _ in range(count)]


def _paced(launch, interval, count):
    """Leaves the GPU idle for the same part of the time on any host that can keep up."""

    def step():
        for _ in range(count):
            due = time.perf_counter() + interval
            launch()
            while time.perf_counter() < due:
                pass

    return step


def training(capturable=False):
    """Six transformer layers of width 1024 on 24 sequences of 512, with AdamW and bf16 autocast."""
    with torch.device("cuda"):
        layers = [torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(6)]
        model, batch = torch.nn.Sequential(*layers), torch.randn(24, 512, 1024)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, capturable=capturable)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(batch) - batch).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def half_idle():
    work = _matmuls(8192, 32)

    def step():
        work()
        torch.cuda.synchronize()
        time.sleep(0.05)

    return step


WORKLOADS = {
    "large matmuls": lambda: _matmuls(8192, 4),
    "graph replay": lambda: captured(_matmuls(2048, 120)),
    "memory-bound": lambda: _additions(1 << 28, 8),
    "training": training,
    "half idle": half_idle,
    "small matmuls": lambda: _matmuls(4096, 8),
    "long kernels": lambda: _matmuls(16384, 1),
    "tiny kernels": lambda: _additions(1 << 22, 500),
    "host-bound kernels": lambda: _additions(4096, 500),
    "paced kernels": lambda: _paced(_additions(1 << 22, 1), 20e-6, 500),
    "memory-bound graphs": lambda: captured(_additions(1 << 24, 60)),
    "100 ms kernels": lambda: _matmuls(32768, 1),
    "100 ms graphs": lambda: captured(_matmuls(4096, 500)),
}


def run(step, start, measure_from, until):
    """Steps a second in the window. As in a real loop, the host is at most one step ahead of the GPU."""
    time.sleep(max(start - time.monotonic(), 0))
    finished, previous, cpu_before = [time.monotonic()], None, time.process_time()
    while finished[-1] < until:
        step()
        event = torch.cuda.Event()
        event.record()
        if previous:
            previous.synchronize()
            finished.append(time.monotonic())
        previous = event
    torch.cuda.synchronize()
    first, last = numpy.interp([measure_from, until], finished, range(len(finished)))
    longest = numpy.diff(numpy.maximum(finished, measure_from)).max(initial=0)
    cores = (time.process_time() - cpu_before) / (time.monotonic() - finished[0])
    return {"rate": (last - first) / (until - measure_from), "longest_ms": 1000 * longest, "cores": cores}


def kernel_lengths(step):
    """Microseconds, longest first, of the kernels in one step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(((event.device_time, event.name[:60]) for event in on_gpu), reverse=True)


def serve(step, start, measure_from, until):
    """One request every 20 ms on average, at random times so that none falls into step with a neighbour."""
    draws, latencies, launching, arrival = random.Random(1), [], [], start
    while (arrival := arrival + draws.uniform(0.010, 0.030)) < until:
        time.sleep(max(arrival - time.monotonic(), 0))
        began = time.monotonic()
        step()
        launched = time.monotonic()
        torch.cuda.synchronize()
        if began >= measure_from:
            latencies.append(1000 * (time.monotonic() - began))
            launching.append(1000 * (launched - began))
        if time.monotonic() > until:
            break
    return {
        "p50": statistics.median(latencies),
        "p99": numpy.percentile(latencies, 99),
        "latencies": latencies,
        "launching": launching,
    }


def main():
    steps = {}
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports for seconds
    for line in sys.stdin:
        request = json.loads(line)
        answer = {}
        if name := request.get("load"):
            steps[name] = WORKLOADS[name]()
            for _ in range(2):
                steps[name]()
            torch.cuda.synchronize()
        elif name := request.get("profile"):
            answer = {"kernels": kernel_lengths(steps[name])}
        elif name := request.get("run"):
            answer = (serve if request.get("serve") else run)(steps[name], *request["times"])
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
