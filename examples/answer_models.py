"""The models of answer_service.py. They know nothing of Ray or of the engine."""

from collections.abc import Iterator

import numpy as np
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

FACTS = [
    "A spider has eight legs.",
    "An insect has six legs.",
    "Mars has two moons, Phobos and Deimos.",
    "Venus has no moon.",
    "Water boils at 100 degrees Celsius at sea level.",
    "Water freezes at 0 degrees Celsius.",
    "Lisbon is the capital of Portugal.",
    "A violin has four strings.",
]

# Pairs of a score and a fact, the best first.
Hits = list[tuple[float, str]]


class Model:
    def __init__(self, kind: type, name: str) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = kind.from_pretrained(name, dtype=torch.float32)

    def tokenize(self, *texts: list[str]) -> dict[str, torch.Tensor]:
        return self.tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")


class Embedder(Model):
    def __init__(self) -> None:
        super().__init__(AutoModel, "sentence-transformers/all-MiniLM-L6-v2")

    def embed(self, texts: list[str]) -> np.ndarray:
        tokens = self.tokenize(texts)
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1)).numpy()


class Index(Model):
    def __init__(self, vectors: np.ndarray) -> None:
        super().__init__(AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2")
        self.vectors = vectors

    def search(self, vector: np.ndarray) -> Hits:
        return sorted(zip((self.vectors @ vector).tolist(), FACTS, strict=True), reverse=True)[:3]

    def is_unsure(self, hits: Hits) -> bool:
        return hits[0][0] - hits[1][0] < 0.25

    def rerank(self, question: str, hits: Hits) -> Hits:
        facts = [fact for _, fact in hits]
        scores = self.model(**self.tokenize([question] * len(facts), facts)).logits[:, 0]
        return sorted(zip(scores.tolist(), facts, strict=True), reverse=True)


class Writer(Model):
    def __init__(self, name: str) -> None:
        super().__init__(AutoModelForCausalLM, name)

    def write(self, question: str, hits: Hits, most_tokens: int) -> Iterator[str]:
        prompt = f"Fact: {hits[0][1]}\nQuestion: {question}\nAnswer:"
        tokens, cache = self.tokenizer(prompt, return_tensors="pt").input_ids, None
        written, sent = [], 0
        for _ in range(most_tokens):
            output = self.model(tokens, past_key_values=cache, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            if tokens.item() == self.tokenizer.eos_token_id:
                return
            written.append(tokens.item())
            # One character may take several tokens.
            text = self.tokenizer.decode(written).rstrip("\N{REPLACEMENT CHARACTER}")
            yield text[sent:]
            sent = len(text)
