"""One tenant's process. It answers each line of JSON with one, and leaves the GPU alone until it loads."""

import faulthandler
import json
import signal
import sys
import time

from bench.swap import workloads

faulthandler.register(signal.SIGUSR1)
for line in sys.stdin:
    began, result = time.monotonic(), None
    match json.loads(line):
        case {"prepare": kind}:
            workloads.prepare(kind)
        case {"load": kind, **sizes}:
            workload = workloads.load(kind, **sizes)
        case {"call": name, **arguments}:
            result = getattr(workload, name)(**arguments)
    print(json.dumps({"result": result, "seconds": time.monotonic() - began}), flush=True)
