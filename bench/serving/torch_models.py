"""The PyTorch workloads, with random weights.

A trainer gives a function that starts one step, and returns one that waits for it. A server gives a function
that answers one request, and returns the seconds that each of its tokens took.
"""

import hashlib
import time

import numpy
import torch
from torch.nn import functional

from bench.limiter.workloads import captured, training
from bench.serving import PROMPT, TOKENS, VOCABULARY
from bench.steps import waitable

DEVICE = "cuda"
GAP_BETWEEN_TOKENS = 0.0003


def _weight(rows, columns):
    return torch.randn(rows, columns, device=DEVICE, dtype=torch.bfloat16).mul_(0.02)


class Decoder:
    """As large as a 3B language model. Every token attends to the whole cache, so one graph serves all."""

    def __init__(self, layers=28, heads=24, hidden=8192):
        self.heads, self.width = heads, 128 * heads
        width = self.width
        shapes = ((3 * width, width), (width, width), (2 * hidden, width), (hidden, width))
        self.layers = [[_weight(*shape) for shape in shapes] for _ in range(layers)]
        self.embedding = _weight(VOCABULARY, width)
        self.caches = (
            _weight(2 * layers * heads * (PROMPT + 1), 128).view(layers, 2, 1, heads, -1, 128).unbind()
        )

    def __call__(self, tokens):
        count, state = len(tokens), self.embedding[tokens]
        place = slice(0, PROMPT) if count > 1 else slice(PROMPT, None)
        for (attend, mix, up, down), cache in zip(self.layers, self.caches, strict=True):
            parts = functional.linear(functional.rms_norm(state, [self.width]), attend)
            parts = parts.view(1, count, 3, self.heads, 128).permute(2, 0, 3, 1, 4)
            cache[..., place, :] = parts[1:]
            keys, values = parts[1:] if count > 1 else cache
            attended = functional.scaled_dot_product_attention(parts[0], keys, values, is_causal=count > 1)
            state = torch.addmm(state, attended.transpose(1, 2).reshape(count, -1), mix)
            gate, value = functional.linear(functional.rms_norm(state, [self.width]), up).chunk(2, dim=1)
            state = torch.addmm(state, functional.silu(gate) * value, down)
        return functional.linear(state[-1:], self.embedding).argmax(dim=1)


def chat(**size):
    """An eager prefill, and then one graph and one read for each token."""
    model, prompt = Decoder(**size), torch.randint(VOCABULARY, [PROMPT], device=DEVICE)
    token = model(prompt)
    decode = captured(lambda: token.copy_(model(token)))

    def answer():
        seconds = []
        for step in [lambda: token.copy_(model(prompt)), *[decode] * TOKENS]:
            resume = time.monotonic() + GAP_BETWEEN_TOKENS * bool(seconds)
            while (began := time.monotonic()) < resume:
                pass
            step()
            token.item()
            seconds.append(time.monotonic() - began)
        return seconds

    return answer


def _llama(layers=8, width=2048):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
    )
    with torch.device(DEVICE):
        return LlamaForCausalLM(config).to(torch.bfloat16)


class _Clock(list):
    """A streamer for `generate`, which puts the prompt and then each token as it is read."""

    def put(self, _tokens):
        self.append(time.monotonic())

    def end(self):
        pass


def transformers_server(**size):
    """Given a static cache, `generate` compiles its decoding step."""
    from transformers import CompileConfig, StaticCache

    model, prompt = _llama(**size).eval(), torch.randint(VOCABULARY, [1, PROMPT], device=DEVICE)
    cache = StaticCache(config=model.config, max_cache_len=PROMPT + TOKENS + 1)
    model.generation_config.update(
        compile_config=CompileConfig(mode="reduce-overhead"),
        max_new_tokens=TOKENS + 1,
        eos_token_id=None,
        pad_token_id=0,
    )

    def answer():
        began, clock = time.monotonic(), _Clock()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, streamer=clock)
        cache.reset()
        return numpy.diff([began, *clock[1:]]).tolist()

    return answer


def small_server(layers=12):
    """As large as BERT-base, at batch 1."""
    with torch.device(DEVICE):
        stack = [torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(layers)]
        model, batch = torch.nn.Sequential(*stack).bfloat16().eval(), torch.randn(1, 128, 768).bfloat16()
    replay = captured(torch.no_grad()(lambda: model(batch)))

    def answer():
        began = time.monotonic()
        replay()
        torch.cuda.synchronize()
        return [time.monotonic() - began]

    return answer


def large_matmuls(size=8192):
    """Each fills the GPU."""
    left, right = _weight(size, size), _weight(size, size)
    return waitable(lambda: [left @ right for _ in range(4)], torch.cuda.Event)


def graph_trainer():
    """An encoder whose whole training step is one graph."""
    return waitable(captured(training(capturable=True)), torch.cuda.Event)


def llama_trainer(length=2048, **size):
    model, batch = _llama(**size).train(), torch.randint(VOCABULARY, [4, length], device=DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return waitable(step, torch.cuda.Event)


def digest(width=2048, steps=40):
    """Of the weights after training in a graph, with kernels that always give the same result."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        layers = [part for _ in range(12) for part in (torch.nn.Linear(width, width), torch.nn.Tanh())]
        model, batch = torch.nn.Sequential(*layers), torch.randn(512, width)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimiser.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimiser.step()

    replay = captured(step)
    for _ in range(steps):
        replay()
    return hashlib.sha256(model[-2].weight.detach().cpu().numpy().tobytes()).hexdigest()[:16]
