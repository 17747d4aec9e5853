"""The model half of llm_server.py: GPT-2 in two pipeline stages, with a KV cache."""

import multiprocessing.connection
import secrets
from dataclasses import dataclass
from typing import Any

import ray
import torch
from transformers import AutoModelForCausalLM

import ray_asyncdag

MODEL = "distilbert/distilgpt2"


@dataclass
class Step:
    # For each request in the batch: its new tokens, or None for "whatever you sampled last".
    tokens: dict[int, list[int] | None]
    finished: list[int]


@ray.remote(num_cpus=0)
class Stage:
    """The first stage also embeds. The last also samples, and passes its tokens to the first."""

    def __init__(self, is_first: bool) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
        self.body, self.head, self.heads = model.transformer, model.lm_head, model.config.n_head
        # The head costs as much as five blocks, so the first stage takes nearly all of them.
        self.blocks = self.body.h[:-1] if is_first else self.body.h[-1:]
        self.caches: dict[int, dict[Any, torch.Tensor]] = {}
        self.sampled: dict[int, int] = {}

    def listen(self) -> tuple[str, bytes]:
        address, key = f"\0llm-{secrets.token_hex(8)}", secrets.token_bytes(32)
        self.listener = multiprocessing.connection.Listener(address, authkey=key)
        return address, key

    def accept(self) -> None:
        self.feedback = self.listener.accept()

    def connect(self, address_and_key: tuple[str, bytes]) -> None:
        address, key = address_and_key
        self.feedback = multiprocessing.connection.Client(address, authkey=key)

    def first_half(self, step: Step) -> tuple[Step, list[int], torch.Tensor]:
        while self.feedback.poll():
            self.sampled |= self.feedback.recv()
        ids, positions, lengths = [], [], []
        for request, given in step.tokens.items():
            while given is None and request not in self.sampled:
                self.sampled |= self.feedback.recv()
            last_sampled = self.sampled.pop(request, None)
            tokens = given or [last_sampled]
            cache = self.caches.get(request)
            start = cache[self.blocks[0]].shape[2] if cache else 0
            ids += tokens
            positions += range(start, start + len(tokens))
            lengths.append(len(tokens))
        hidden = self.body.wte(torch.tensor(ids)) + self.body.wpe(torch.tensor(positions))
        return step, lengths, self._run_blocks(step, lengths, hidden)

    def second_half(self, passed: tuple[Step, list[int], torch.Tensor], defers: bool) -> Any:
        step, lengths, hidden = passed
        hidden = self._run_blocks(step, lengths, hidden)
        logits = self.head(self.body.ln_f(hidden[torch.tensor(lengths).cumsum(0) - 1]))

        def sample() -> dict[int, int]:
            """On a GPU this is the wait for the copy to the host, while the next step launches."""
            tokens = dict(zip(step.tokens, logits.argmax(-1).tolist(), strict=True))
            self.feedback.send(tokens)
            return tokens

        return ray_asyncdag.defer(sample) if defers else sample()

    def _run_blocks(self, step: Step, lengths: list[int], hidden: torch.Tensor) -> torch.Tensor:
        for request in step.finished:
            self.caches.pop(request, None)
            self.sampled.pop(request, None)
        for block in self.blocks:
            projected = block.attn.c_attn(block.ln_1(hidden)).split(lengths)
            attended = [
                self._attend(block, *each) for each in zip(step.tokens, projected, strict=True)
            ]
            hidden = hidden + block.attn.c_proj(torch.cat(attended))
            hidden = hidden + block.mlp(block.ln_2(hidden))
        return hidden

    def _attend(self, block: Any, request: int, projected: torch.Tensor) -> torch.Tensor:
        parts = projected.view(len(projected), 3, self.heads, -1).permute(1, 2, 0, 3)
        cache = self.caches.setdefault(request, {})
        is_prompt = block not in cache
        cache[block] = parts[1:] if is_prompt else torch.cat([cache[block], parts[1:]], dim=2)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(parts[0], *cache[block], is_causal=is_prompt).transpose(0, 1).flatten(1)
