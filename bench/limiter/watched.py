"""`aliquot metrics` beside `nvidia-smi` and the card's own counter, with a busy and an idle tenant."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from bench.limiter.alone import window
from bench.limiter.card import MIB
from bench.limiter.systems import SCRATCH, Aliquot, Share, new_card
from bench.limiter.together import load, tenants

IDLE = Share(2048)
# Each busy tenant has a size of its own, by which its series are told apart.
BUSY = {
    "training": ("training", Share(16000)),
    "half idle": ("half idle", Share(16001)),
    "training, cap 40": ("training", Share(16002, compute=40)),
}
POINTS = 3
# By DCGM_FI_DEV_ name: nvidia-smi's field, and by how much two readings a moment apart may differ.
FIELDS = {
    "FB_USED": ("memory.used", 1),
    "FB_FREE": ("memory.free", 1),
    "FB_RESERVED": ("memory.reserved", 1),
    "SM_CLOCK": ("clocks.sm", 100),
    "MEM_CLOCK": ("clocks.mem", 0),
    "GPU_TEMP": ("temperature.gpu", 3),
    "MEMORY_TEMP": ("temperature.memory", 3),
    "POWER_USAGE": ("power.draw", 30),
    "GPU_UTIL": ("utilization.gpu", POINTS),
    "MEM_COPY_UTIL": ("utilization.memory", POINTS),
    "ENC_UTIL": ("utilization.encoder", 0),
    "DEC_UTIL": ("utilization.decoder", 0),
    "ECC_SBE_VOL_TOTAL": ("ecc.errors.corrected.volatile.total", 0),
    "ECC_DBE_VOL_TOTAL": ("ecc.errors.uncorrected.volatile.total", 0),
}


def _scrape(state, seconds):
    """Values by metric, and then by tenant; the card's own are under None."""
    command = [sys.executable, "-m", "aliquot", "metrics", "--interval", str(seconds)]
    text = subprocess.check_output(command, text=True, env=os.environ | {"ALIQUOT_STATE_DIR": str(state)})
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            values.setdefault(family.name, {})[sample.labels.get("tenant")] = sample.value
    return values


def _percent_used(values, share):
    granted = values["aliquot_tenant_memory_granted_bytes"]
    (tenant,) = (tenant for tenant, size in granted.items() if size == share.memory_mib * MIB)
    return 100 * values["aliquot_tenant_compute_used_ratio"][tenant]


def _beside_nvidia_smi(card, values):
    """Pairs of our figure and nvidia-smi's. One that the card lacks is None."""
    fields = ",".join(field for field, _ in FIELDS.values())
    query = ["nvidia-smi", "--id", card.uuid, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    shown = subprocess.check_output(query, text=True).split(", ")
    return {
        name: (values.get(f"DCGM_FI_DEV_{name}", {}).get(None), None if "N/A" in text else float(text))
        for name, text in zip(FIELDS, shown, strict=True)
    }


def _agree(ours, theirs, margin):
    return ours is theirs if None in (ours, theirs) else abs(ours - theirs) <= margin


def monitor(card, _systems, options):
    shared, seconds, gpu_time, device = new_card(), 1.5 * options.seconds, {}, {}
    shares = [IDLE, *(share for _, share in BUSY.values())]
    with tenants([Aliquot()], shares, shared) as ((idle, *workers),), ThreadPoolExecutor() as pool:
        load([idle, *workers], ["tiny kernels", *(name for name, _ in BUSY.values())])
        for worker, (case, (name, share)) in zip(workers, BUSY.items(), strict=True):
            worker.send(run=name, times=window(0, seconds + 3))
            time.sleep(1)
            scrape = pool.submit(_scrape, SCRATCH / shared, seconds)
            counted, values = card.busy_percent(*window(0.4, seconds)[1:]), scrape.result()
            # The first case is steady, so readings a moment apart can be compared.
            device = device or _beside_nvidia_smi(card, values)
            worker.receive()
            gpu_time[case] = {
                "the card's counter": counted,
                "busy tenant": _percent_used(values, share),
                "idle tenant": _percent_used(values, IDLE),
            }

    targets = {name: _agree(*device[name], margin) for name, (_, margin) in FIELDS.items()}
    for case, row in gpu_time.items():
        counted, busy, unused = row.values()
        targets[case] = abs(busy - counted) <= POINTS and unused <= POINTS
    return {"device": device, "gpu_time": gpu_time, "targets": targets}
