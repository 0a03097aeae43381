"""llama.cpp's own server, unchanged, as a child of the worker and so under its share."""

import json
import re
import subprocess
import tempfile
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

import numpy

from bench.serving import PROMPT, TOKENS, VOCABULARY

HOST, PATIENCE = "127.0.0.1", 60
# With the device named, a build without CUDA fails, where it would otherwise be timed on the CPU.
OPTIONS = (
    f"--host {HOST} --port 0 --device CUDA0 --n-gpu-layers 999 --fit off --threads 1 "
    f"--parallel 1 --ctx-size {2 * PROMPT} --cache-ram 0"
).split()


def write_model(path, layers=20, heads=16, hidden=5632):
    """As large as a 1B Llama, in F16. One run of random weights repeats throughout, which is quick."""
    import gguf

    width, shared_heads = 128 * heads, heads // 4
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2 * PROMPT)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    # All of it is ASCII, since the server holds back a token that ends within a character.
    special, characters = ["<unk>", "<s>", "</s>"], [f"<0x{code:02X}>" for code in range(128)]
    words = [f"w{number}" for number in range(VOCABULARY - len(special) - len(characters))]
    kinds = {gguf.TokenType.CONTROL: special, gguf.TokenType.BYTE: characters, gguf.TokenType.NORMAL: words}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([token for tokens in kinds.values() for token in tokens])
    writer.add_token_types([kind for kind, tokens in kinds.items() for _ in tokens])

    # A prime length, so that no two rows are alike.
    run = numpy.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(numpy.float16)
    weights = numpy.resize(run, max(VOCABULARY, hidden) * width)
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm")),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (128 * shared_heads, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)),
        "ffn_down": (width, hidden),
    }
    shapes = {"token_embd": (VOCABULARY, width), "output_norm": None, "output": (VOCABULARY, width)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        tensor = weights[: numpy.prod(shape)].reshape(shape) if shape else numpy.ones(width, numpy.float32)
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _start(program, model):
    """Returns its port once the model is loaded. The server ends with this process, however that ends."""
    with tempfile.NamedTemporaryFile() as log:
        command = ["setpriv", "--pdeathsig", "KILL", "--", program, "--model", model, *OPTIONS]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + PATIENCE
        while server.poll() is None and time.monotonic() < deadline:
            if found := re.search(rb"listening on http://[\d.]+:(\d+)\D", Path(log.name).read_bytes()):
                return int(found[1])
            time.sleep(0.05)
        raise RuntimeError(f"llama-server did not start:\n{Path(log.name).read_text(errors='replace')}")


def llama_cpp_server(program, model):
    """Each token is timed as it reaches the client."""
    port = _start(program, model)
    prompt = numpy.random.default_rng(0).integers(VOCABULARY, size=PROMPT).tolist()
    options = {"stream": True, "cache_prompt": False, "ignore_eos": True, "temperature": 0}
    request = json.dumps({"prompt": prompt, "n_predict": TOKENS + 1, **options}).encode()

    def answer():
        with closing(HTTPConnection(HOST, port, timeout=PATIENCE)) as connection:
            began = time.monotonic()
            connection.request("POST", "/completion", request, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise RuntimeError(f"llama-server refused the request: {response.read()!r}")
            *tokens, (_, summary) = [
                (time.monotonic(), line) for line in response if line.startswith(b"data:")
            ]
        read = json.loads(summary.removeprefix(b"data:")).get("timings", {}).get("prompt_n")
        if (read, len(tokens)) != (PROMPT, TOKENS + 1):
            counts = f"read {read} of {PROMPT} tokens and gave {len(tokens)} of {TOKENS + 1}"
            raise RuntimeError(f"llama-server {counts}: {summary!r}")
        return numpy.diff([began, *(arrived for arrived, _ in tokens)]).tolist()

    return answer
