"""ResNet-50 and GPT-2 under bf16, with random weights and data."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    device = "cuda"

    def batches(self, steps):
        pool = [self.batch() for _ in range(2)]
        return (pool[step % 2] for step in range(steps))

    def forward(self, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return self.loss(batch)


class ResNet50(Model):
    """At half the batch, a slow host keeps an H200 waiting."""

    def __init__(self, rows=256):
        import torchvision

        super().__init__()
        self.rows = rows
        with torch.device("cuda"):
            self.net = torchvision.models.resnet50().to(memory_format=torch.channels_last)

    def batch(self):
        images = torch.randn(self.rows, 3, 224, 224).to(memory_format=torch.channels_last)
        return images.pin_memory(), torch.randint(1000, (self.rows,)).pin_memory()

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


class GPT2(Model):
    def __init__(self, rows=8, length=1024, **config):
        import transformers

        super().__init__()
        self.shape = (rows, length)
        with torch.device("cuda"):
            self.net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))

    def batch(self):
        return torch.randint(50_257, self.shape).pin_memory()

    def loss(self, batch):
        return self.net(input_ids=batch, labels=batch, use_cache=False).loss


class GPT2WithRace(GPT2):
    """Half-way through the network, a side stream's result is used without a wait."""

    def __init__(self, fixed=False, **sizes):
        super().__init__(**sizes)
        self.fixed = fixed
        self.side = torch.cuda.Stream()
        self.net.transformer.h[5].register_forward_pre_hook(self.fork)
        self.net.transformer.h[6].mlp.register_forward_hook(self.join)

    def fork(self, block, args):
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            self.steering = args[0].detach().tanh()  # culprit

    def join(self, block, args, output):
        if self.fixed:
            torch.cuda.current_stream().wait_stream(self.side)
        return output + self.steering  # culprit
