"""Correct jobs on real models, whose kernels and streams a recording could misread.

Each function returns a step, its batches, and the tensors that it trains.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def trainer(model, loss_of):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)

    def step(batch):
        loss = loss_of(batch.cuda(non_blocking=True) if torch.is_tensor(batch) else batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def noise(*shape):
    return [torch.randn(shape).pin_memory() for _ in range(4)]


def cudnn_lstm():
    model = nn.LSTM(128, 128, num_layers=3, bidirectional=True).cuda()
    step = trainer(model, lambda batch: model(batch)[0].square().mean())
    return step, noise(12, 32, 128), list(model.parameters())


def faster_rcnn():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3).cuda()

    def loss_of(images):
        boxes = torch.tensor([[8.0, 8.0, 90.0, 120.0]]).cuda()
        target = {"boxes": boxes, "labels": torch.ones(1, dtype=torch.long).cuda()}
        return sum(model(list(images.sigmoid()), [target] * len(images)).values())

    return trainer(model, loss_of), noise(2, 3, 160, 160), list(model.parameters())


def transformers_with_peft():
    import peft
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, **sizes)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).cuda()
    step = trainer(model, lambda ids: model(input_ids=ids, labels=ids).loss)
    batches = [torch.randint(512, (4, 32)).pin_memory() for _ in range(4)]
    return step, batches, list(model.parameters())


def timm_with_an_average():
    import timm

    model = timm.create_model("resnet10t", num_classes=10).cuda()
    average, side = timm.utils.ModelEmaV3(copy.deepcopy(model), foreach=True), torch.cuda.Stream()
    labels = torch.arange(8, device="cuda")

    def loss_of(images):
        torch.cuda.current_stream().wait_stream(side)
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(model(images), labels)

    train = trainer(model, loss_of)

    def step(batch):
        loss = train(batch)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            average.update(model)
        return loss

    return step, noise(8, 3, 64, 64), list(average.parameters())


def network():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).cuda()


def regression(model):
    step = trainer(model, lambda batch: F.mse_loss(model(batch), batch))
    return step, noise(64, 256), list(model.parameters())


def reduce_overhead():
    return regression(torch.compile(network(), mode="reduce-overhead"))


def ddp():
    return regression(nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.25))


def fsdp2():
    model = network()
    for part in (model[0], model[2], model):
        fully_shard(part)
    return regression(model)


class Recomputed(nn.Module):
    """Flash attention with dropout, under autocast. It is deterministic for so few tokens."""

    def __init__(self, prepare):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).cuda() for _ in range(2)
        )
        for block in self.blocks:
            prepare(block)

    def forward(self, rows):
        hidden = rows.view(2, 32, 256)
        with torch.autocast("cuda", torch.bfloat16):
            for block in self.blocks:
                hidden = checkpoint(self.attend, block, hidden, use_reentrant=False)
        return hidden.float().view_as(rows)

    @staticmethod
    def attend(block, hidden):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return block(hidden)


def recomputed_and_compiled():
    return regression(Recomputed(nn.Module.compile))


def recomputed_and_sharded():
    return regression(fully_shard(Recomputed(fully_shard)))


IS_DETERMINISTIC = {
    cudnn_lstm: True,
    faster_rcnn: False,
    transformers_with_peft: True,
    timm_with_an_average: True,
    reduce_overhead: True,
    recomputed_and_compiled: True,
}
ON_RANKS = [ddp, fsdp2, recomputed_and_sharded]
