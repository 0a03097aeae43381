"""The GPU as seen from outside every tenant, through NVML."""

import threading
import time

import pynvml

MIB = 1 << 20


class Card:
    def __init__(self):
        pynvml.nvmlInit()
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        self.name = pynvml.nvmlDeviceGetName(self.handle)
        self.uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        self.driver = pynvml.nvmlSystemGetDriverVersion()

    def compute_mode(self):
        return pynvml.nvmlDeviceGetComputeMode(self.handle)

    def used_mib(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle).used / MIB

    def busy_percent(self, start, end):
        """How much of the time between two readings of the monotonic clock the GPU was at work.

        This is the card's own counter (GPM, from Hopper on). The figure that nvidia-smi shows is sampled,
        and can fall into step with an even pattern of pauses.
        """
        request = pynvml.c_nvmlGpmMetricsGet_t(version=pynvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=1)
        request.metrics[0].metricId = pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL
        samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]
        for sample, moment in zip(samples, (start, end), strict=True):
            time.sleep(max(moment - time.monotonic(), 0))
            pynvml.nvmlGpmSampleGet(self.handle, sample)
        request.sample1, request.sample2 = samples
        pynvml.nvmlGpmMetricsGet(request)
        for sample in samples:
            pynvml.nvmlGpmSampleFree(sample)
        return request.metrics[0].value

    def peak_during(self, action):
        """The result of `action`, and the most MiB that the card held while it ran."""
        readings, done = [], threading.Event()

        def watch():
            while not done.wait(0.002):
                readings.append(self.used_mib())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            result = action()
        finally:
            done.set()
            watcher.join()
        return result, max([*readings, self.used_mib()])
