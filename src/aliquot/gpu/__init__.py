"""The hardware: NVML, CUDA, PCI, driver files and CDI."""
