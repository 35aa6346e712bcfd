"""These are the models that the benchmark trains, with random weights and data.

Each has its real size on a GPU, and a small one on a CPU.
"""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_Size = TypeVar("_Size")


class Job(nn.Module):
    """A `Job` is a model whose `forward(batch)` returns the loss, with its data and optimizer."""

    title: str
    uses_bf16 = False
    has_side_streams = False

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device

    def size(self, *, gpu: _Size, cpu: _Size) -> _Size:
        return gpu if self.device == "cuda" else cpu

    def batch(self) -> Any:
        """Return a new batch on the host."""
        raise NotImplementedError

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)

    def before_update(self) -> None:
        """Do what the job does between its backward pass and its optimizer's step."""


class TinyMLP(Job):
    """This model's step is nearly all Python, so the GPU's work hides none of the guard's."""

    title = "Tiny MLP"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))

    def batch(self) -> Any:
        return torch.randn(16, 32), torch.randint(4, (16,))

    def forward(self, batch: Any) -> Tensor:
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)


class ResNet50(Job):
    """This is torchvision's ResNet-50 at batch 128, with its channels last."""

    title = "ResNet-50"
    uses_bf16 = True

    def __init__(self, device: str) -> None:
        from torchvision.models import resnet50

        super().__init__(device)
        sizes = self.size(gpu={}, cpu={"width_per_group": 4})
        self.net = resnet50(**sizes).to(memory_format=torch.channels_last)

    def batch(self) -> Any:
        rows, side = self.size(gpu=(128, 224), cpu=(4, 32))
        images = torch.randn(rows, 3, side, side).to(memory_format=torch.channels_last)
        return images, torch.randint(1000, (rows,))

    def forward(self, batch: Any) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)


class GPT2(Job):
    """This is the smallest GPT-2 of transformers, on 8 sequences of 1,024 tokens."""

    title = "GPT-2"
    uses_bf16 = True

    def __init__(self, device: str) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__(device)
        sizes = self.size(gpu={}, cpu={"n_embd": 24, "n_layer": 7, "vocab_size": 512})
        self.net = GPT2LMHeadModel(GPT2Config(**sizes))

    def batch(self) -> Any:
        return torch.randint(self.net.config.vocab_size, self.size(gpu=(8, 1024), cpu=(2, 32)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss


class GPT2WithSideStream(GPT2):
    """Half-way through this GPT-2, hooks compute a steering vector on a side stream."""

    title = "GPT-2 with a side stream"
    has_side_streams = True
    waits = True

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.side = torch.get_device_module(device).Stream()
        self.net.transformer.h[5].register_forward_pre_hook(self.fork)
        self.net.transformer.h[6].mlp.register_forward_hook(self.join)

    def fork(self, block: nn.Module, args: tuple[Tensor, ...]) -> None:
        streams = torch.get_device_module(self.device)
        self.side.wait_stream(streams.current_stream())
        with streams.stream(self.side):
            self.steering = args[0].detach().tanh()  # culprit

    def join(self, block: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.waits:
            torch.get_device_module(self.device).current_stream().wait_stream(self.side)
        return output + self.steering  # culprit


class GPT2WithRace(GPT2WithSideStream):
    """This GPT-2 uses its side stream's result without a wait."""

    title = "GPT-2 with a race"
    waits = False


class LSTM(Job):
    """This is a word-level language model. cuDNN runs its layers on streams of its own."""

    title = "LSTM"
    has_side_streams = True

    def __init__(self, device: str) -> None:
        super().__init__(device)
        words, width = self.size(gpu=(10_000, 1024), cpu=(256, 32))
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(width, words)

    def batch(self) -> Any:
        return torch.randint(self.head.out_features, self.size(gpu=(64, 129), cpu=(8, 17)))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.embedding(tokens[:, :-1]))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


class GraphNetwork(Job):
    """This is a three-layer GCN on sampled subgraphs. Its atomic additions make results vary."""

    title = "Graph network"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        width = self.size(gpu=256, cpu=16)
        self.layers = nn.ModuleList(nn.Linear(inputs, width) for inputs in (128, width, width))
        self.head = nn.Linear(width, 40)

    def batch(self) -> Any:
        nodes, edges = self.size(gpu=(60_000, 800_000), cpu=(256, 2048))
        return {
            "features": torch.randn(nodes, 128),
            "edges": torch.randint(nodes, (2, edges)),
            "labels": torch.randint(40, (nodes,)),
        }

    def forward(self, graph: dict[str, Tensor]) -> Tensor:
        hidden, (sources, targets) = graph["features"], graph["edges"]
        degrees = hidden.new_ones(len(hidden)).index_add(0, targets, hidden.new_ones(len(targets)))
        weights = (degrees[sources] * degrees[targets]).rsqrt()[:, None]
        for layer in self.layers:
            hidden = layer(hidden)
            messages = hidden.index_select(0, sources) * weights
            hidden = hidden.index_add(0, targets, messages).relu()
            hidden = F.dropout(hidden, 0.5, self.training)
        return F.cross_entropy(self.head(hidden), graph["labels"])


class Detector(Job):
    """This is torchvision's Faster R-CNN on two images. Its shapes depend on the data."""

    title = "Faster R-CNN"

    def __init__(self, device: str) -> None:
        from torchvision.models import detection
        from torchvision.ops import MultiScaleRoIAlign

        super().__init__(device)
        small = partial(
            detection.fasterrcnn_mobilenet_v3_large_fpn,
            min_size=48,
            box_batch_size_per_image=8,
            box_roi_pool=MultiScaleRoIAlign(["0"], output_size=2, sampling_ratio=2),
        )
        build = self.size(gpu=detection.fasterrcnn_resnet50_fpn, cpu=small)
        self.net = build(weights_backbone=None, num_classes=21)

    def batch(self) -> Any:
        side = self.size(gpu=800, cpu=48)
        corners = torch.rand(2, 5, 2) * side / 2
        targets = [
            {"boxes": torch.cat([near, near + side / 3], 1), "labels": torch.randint(1, 21, (5,))}
            for near in corners
        ]
        return [torch.rand(3, side, side) for _ in targets], targets

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.9)

    def forward(self, batch: Any) -> Tensor:
        images, targets = batch
        return sum(self.net(images, targets).values())


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class _Experts(nn.Module):
    """This layer sends each token to two of eight experts, with a host sync for each expert."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 8)
        self.experts = nn.ModuleList(_mlp(width) for _ in range(8))

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            outputs = expert(tokens[rows]) * weights[rows, places, None]
            mixed.index_add_(0, rows, outputs.to(mixed.dtype))
        return mixed.view_as(hidden)


class _Block(nn.Module):
    """This is a transformer's block, with causal attention."""

    def __init__(self, width: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = feed_forward

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, 64))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(self.norm(hidden))


class _LanguageModel(Job):
    """This is a stack of blocks that predicts the next token."""

    uses_bf16 = True

    def stack(self, width: int, feed_forwards: list[nn.Module]) -> None:
        words = self.size(gpu=8192, cpu=256)
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.Sequential(*(_Block(width, layer) for layer in feed_forwards))

    def batch(self) -> Any:
        return torch.randint(self.head.out_features, self.size(gpu=(24, 513), cpu=(2, 33)))

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class MixtureOfExperts(_LanguageModel):
    """This is a language model whose four blocks each have eight experts."""

    title = "Mixture of experts"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        width, depth = self.size(gpu=(512, 4), cpu=(64, 1))
        self.stack(width, [_Experts(width) for _ in range(depth)])

    def optimizer(self) -> torch.optim.Optimizer:
        """Return an AdamW too slow to change the routing, as cuBLAS is slow at each new shape."""
        return torch.optim.AdamW(self.parameters(), lr=1e-12)


class CompiledTransformer(_LanguageModel):
    """This language model compiles each block by itself, so that all share one compilation."""

    title = "Compiled transformer"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        width, depth = self.size(gpu=(768, 12), cpu=(64, 2))
        self.stack(width, [_mlp(width) for _ in range(depth)])
        for block in self.blocks:
            block.compile()


JOBS: dict[str, type[Job]] = {
    "resnet": ResNet50,
    "gpt2": GPT2,
    "gpt2-side-stream": GPT2WithSideStream,
    "lstm": LSTM,
    "detector": Detector,
    "compiled": CompiledTransformer,
    "experts": MixtureOfExperts,
    "graph": GraphNetwork,
    "mlp": TinyMLP,
}
"""These are the names that `--jobs` takes. Jobs that start quickly come last, since they can make
do with whatever time the others leave."""
