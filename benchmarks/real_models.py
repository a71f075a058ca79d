"""Six models from `transformers`, unchanged, with random weights and at sizes that fill a Hopper GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as library


class Model(NamedTuple):
    make: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    """Of a batch of tokens or of images."""
    trains: bool = False

    def built(self, device: str) -> torch.nn.Module:
        """Return it in bfloat16, as a module that takes one batch and returns its loss or its last layer."""
        torch.manual_seed(0)
        with torch.device(device):
            return _Wrapped(self.make(), self.trains).to(torch.bfloat16).train(self.trains)

    def batch(self, device: str, rows: int | None = None) -> torch.Tensor:
        torch.manual_seed(1)
        shape = rows or self.shape[0], *self.shape[1:]
        return (
            torch.randint(30000, shape, device=device)
            if len(shape) == 2
            else torch.randn(shape, device=device).bfloat16()
        )


class _Wrapped(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, trains: bool) -> None:
        super().__init__()
        self.inner, self.trains = inner, trains

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.inner(batch, labels=batch, use_cache=False).loss if self.trains else self.inner(batch)[0]


def _llama() -> torch.nn.Module:
    """The layers of Llama 3.2 1B, half as many, with Llama 2's vocabulary."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return library.LlamaForCausalLM(library.LlamaConfig(num_hidden_layers=8, vocab_size=32000, **sizes))


def _gpt2() -> torch.nn.Module:
    """It has no dropout, so that its gradients can be compared."""
    model = library.GPT2LMHeadModel(library.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    model.loss_type = "ForCausalLM"  # which is its default, after a warning that would break the graph
    return model


IMAGES = 3, 224, 224
MODELS = {
    "llama": Model(_llama, (4, 2048), trains=True),
    "gpt2": Model(_gpt2, (8, 1024), trains=True),
    "bert": Model(lambda: library.BertModel(library.BertConfig()), (64, 512)),
    "vit": Model(lambda: library.ViTForImageClassification(library.ViTConfig(num_labels=1000)), (128, *IMAGES)),
    "resnet50": Model(
        lambda: library.ResNetForImageClassification(library.ResNetConfig(num_labels=1000)), (128, *IMAGES)
    ),
    "convnext": Model(
        lambda: library.ConvNextForImageClassification(library.ConvNextConfig(num_labels=1000)), (128, *IMAGES)
    ),
}
