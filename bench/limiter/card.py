"""The GPU as seen from outside every tenant, through NVML."""

import statistics
import threading
import time

import pynvml

MIB = 1 << 20


class Card:
    def __init__(self):
        pynvml.nvmlInit()
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        self.name = pynvml.nvmlDeviceGetName(self.handle)
        self.driver = pynvml.nvmlSystemGetDriverVersion()

    def used_mib(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle).used / MIB

    def busy_percent(self, start, end):
        """The mean of the driver's utilisation figure, polled between two times on the monotonic clock."""
        time.sleep(max(start - time.monotonic(), 0))
        readings = []
        while time.monotonic() < end:
            readings.append(pynvml.nvmlDeviceGetUtilizationRates(self.handle).gpu)
            time.sleep(0.05)
        return statistics.fmean(readings)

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
