"""Pure decisions: what fits, which is best and whom to preempt."""

import os

# numpy would start a thread per core for products that take microseconds. It reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
