"""The far end of `NVMLProcess`. It lasts as long as the node's agent, so it imports little."""

import os
import pickle
import signal
import sys
from typing import BinaryIO

from aliquot.gpu.nvml import NVML, NVMLError

SIZE_BYTES = 4


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    nvml: NVML | None = None
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        answer: tuple[NVMLError | None, object] = None, None
        try:
            if nvml is None:
                nvml = NVML(*request)
            else:
                function, args, kwargs = request
                answer = None, function(nvml, *args, **kwargs)
        except NVMLError as error:
            answer = error, None
        encoded = pickle.dumps(answer)
        answers.write(len(encoded).to_bytes(SIZE_BYTES) + encoded)
        answers.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Whatever the driver prints must not land among the answers.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as pipe:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        _serve(sys.stdin.buffer, pipe)
