"""No document is learned from another, whether or not the architecture can be packed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from regrow.core.config.recipe_spec import RecipeSpec
from regrow.training.recipes import train_loop
from tiny_recipes import write_lines

DOCUMENTS = ["first of all", "b", "the third<|end|>has two turns", "fourth"]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 4}
GROUPED = HEADS | {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
# With whether it is packed, where that does not depend on the release of transformers.
ARCHITECTURES = {
    "llama": (GROUPED, True),
    "mistral": (GROUPED | {"sliding_window": 4}, True),
    "qwen3": (GROUPED, True),
    "gpt2": (HEADS, True),
    "gpt_oss": (GROUPED | {"num_local_experts": 4, "sliding_window": 4}, None),
    "bloom": (HEADS, None),
    "mamba": ({}, False),
    "lfm2": (HEADS | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, None),
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))


def prepare(kind, data, context):
    config = {"model_type": kind, **SMALL, **ARCHITECTURES[kind][0]}
    keys = {"tokenizer": "bytes", "held_out": 0, "context": context}
    return train_loop.prepare(RecipeSpec(config=config, data=data, **keys))


def assert_learned_one_by_one(prepared, documents):
    model = prepared.builder.initial().eval()
    with torch.no_grad():
        batch = prepared.collate(list(prepared.datasets.training))
        loss, learned = train_loop._loss(model, prepared.builder, batch)
        alone = [
            functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            for ids in map(torch.tensor, documents)
        ]
    assert learned == len(torch.cat(alone))
    assert loss.item() == pytest.approx(torch.cat(alone).mean().item(), rel=1e-5)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_loss_is_that_of_each_document_alone(kind):
    records = [{"text": text} for text in DOCUMENTS] + [{"prompt": "p", "completion": "air"}]
    prepared = prepare(kind, write_lines("a.jsonl", *records), context=99)
    is_packed = len(prepared.datasets.training) == 2
    assert ARCHITECTURES[kind][1] in (None, is_packed)
    assert is_packed != any("not packed" in remark for remark in prepared.datasets.remarks)
    texts = [f"{text}<|end|>" for text in [*DOCUMENTS, "pair"]]
    assert_learned_one_by_one(prepared, prepared.tokenizer(texts)["input_ids"])


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_a_token_files_documents_end_with_the_end_token(kind):
    end = 256
    documents = [[1, 2, 3, end], [4, end], [5, 6, 7, 8, end]]
    np.concatenate([documents[0], [end], *documents[1:]]).astype(np.uint16).tofile("a.bin")
    assert_learned_one_by_one(prepare(kind, "a.bin", context=11), documents)


def test_a_sample_with_nothing_to_learn_weighs_nothing():
    Path("a.bin").write_bytes(np.full(5, 256, np.uint16).tobytes())
    prepared = prepare("llama", "a.bin", context=4)
    batch = prepared.collate(list(prepared.datasets.training))
    loss, learned = train_loop._loss(prepared.builder.initial(), prepared.builder, batch)
    assert (loss.item(), learned) == (0, 0)
