"""Races from public reports, most of them in a library's own release. The twin uses a later one.

The functions are like those of `outside_the_step`, but each needs a process of its own.
"""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests import releases
from tests.cases import outside_the_step
from tests.cases.base import CLASSES, WIDTH, Case, Loader
from tests.cases.outside_the_step import Pinned, finds, finished, fit, pinned
from tests.harness import QUIET, Module, run


def predict(guard, module, loader, callbacks=()):
    callbacks = [*callbacks, *filter(None, [guard])]
    return pl.Trainer(devices=1, callbacks=callbacks, **QUIET).predict(module, loader)


@finds("batch-overwritten")
def timm_prefetch_loader(guard_for, fixed):
    """timm, pull request 2784."""
    releases.use("timm", "1.0.32" if fixed else "1.0.28")
    from timm.data.loader import PrefetchLoader

    class Images(Case):
        def forward(self, batch):
            return super().forward((batch[0].flatten(1), batch[1]))

    images = torch.randint(256, (24 * 64, 1, 32, 32), dtype=torch.uint8)
    data = TensorDataset(images, torch.randint(CLASSES, (len(images),)))
    loader = PrefetchLoader(DataLoader(data, 64, pin_memory=True), (0.5,), (0.25,), channels=1)
    run("ignite", case := Images(), guard_for("ignite"), loader=loader)
    return finished(case.parameters())


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * width)
        self.down = nn.Linear(width, WIDTH)

    def gated(self, inputs):
        gate, value = self.up(self.norm(inputs)).chunk(2, -1)
        return F.silu(gate) * value

    def forward(self, inputs):
        return inputs + self.down(self.gated(inputs))


class Offloaded(Pinned):
    def __init__(self, offloading, widths, recomputes=False):
        super().__init__()
        self.blocks, self.recomputes = nn.ModuleList(map(GatedBlock, widths)), recomputes
        self.offloading = offloading(use_streams=True, use_pin_memory=True)

    def forward(self, batch):
        with self.offloading:
            x = self.trunk(batch[0])
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
            return self.loss(x, batch[1])


class OffloadedOnASideStream(Offloaded):
    def build(self):
        self.side = torch.cuda.Stream()

    def forward(self, batch):
        self.side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            loss = super().forward(batch)
        main.wait_stream(self.side)
        return loss


def trained(guard, case):
    fit(guard, Module(case), Loader(case, 12))
    return finished(case.parameters())


@finds("stream-race")
def trl_offloads_activations(guard_for, fixed, model=Offloaded):
    """TRL, pull request 7195."""
    releases.use("trl", "1.14.2" if fixed else "1.13.0")
    from accelerate import PartialState
    from trl.models.activation_offloading import OffloadActivations

    PartialState()  # for TRL's warning, should the host be short of memory
    return trained(guard_for("lightning"), model(OffloadActivations, [WIDTH // 2] * 2))


@finds("stream-race")
def trl_offloads_from_a_side_stream(guard_for, fixed):
    return trl_offloads_activations(guard_for, fixed, OffloadedOnASideStream)


@finds("stream-race")
def torchtune_offloads_activations(guard_for, fixed):
    """torchtune, issue 1867."""
    stand_ins = {
        "torchao": {},
        "torchao.dtypes.nf4tensor": {"NF4Tensor": type(None)},
        "torchtune.modules": {"TiedLinear": None},
        "torchtune.utils": {"get_logger": lambda level: None},
    }
    version, file = "0.5.0" if fixed else "0.3.1", "training/_activation_offloading.py"
    offloading = releases.one_module("torchtune", version, file, stand_ins).OffloadActivations
    return trained(guard_for("lightning"), Offloaded(offloading, [WIDTH] * 5, recomputes=True))


@finds("stream-race")
def torchao_offloads_the_optimizer(guard_for, fixed):
    """torchao, pull request 1649."""
    utils = {"TORCH_VERSION_AT_LEAST_2_4": True, "get_available_devices": lambda: ["cuda"]}
    version, file = "0.9.0" if fixed else "0.8.0", "prototype/low_bit_optim/cpu_offload.py"
    released = releases.one_module("torchao", version, file, {"torchao.utils": utils})
    model = nn.Sequential((case := Case()).trunk, case.head).cuda()
    optimizer = released.CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    engine = create_supervised_trainer(model, optimizer, F.cross_entropy, "cuda", non_blocking=True)
    if guard := guard_for("ignite"):
        guard.attach(engine)
    engine.run(pinned(case))
    return finished(case.parameters())


@finds("early-host-read")
def lightning_writes_predictions(guard_for, fixed):
    """Lightning, issue 11287: an old `move_data_to_device` in today's Trainer."""
    imports = {"_compare_version": None, "_TORCHTEXT_AVAILABLE": False}
    pl.loops.prediction_loop.move_data_to_device = releases.one_module(
        "pytorch_lightning",
        "1.5.8" if fixed else "1.5.7",
        "utilities/apply_func.py",
        {"pytorch_lightning.utilities.imports": imports},
    ).move_data_to_device

    class Predicts(Module):
        def predict_step(self, batch, batch_idx):
            return self.case.trunk(batch[0])

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.written = torch.cat(predictions)

    case, writer = Case(), Writer("epoch")
    predict(guard_for("lightning"), Predicts(case), DataLoader(pinned(case), None), [writer])
    return [writer.written]


@finds("stream-race")
def transformers_offloads_its_cache(guard_for, fixed):
    """The twin adds the wait that 5.27.1 has, so the race needs an earlier transformers."""
    from transformers import Cache, LlamaConfig, LlamaForCausalLM

    def waiting(cache, *args, prefetch=Cache.prefetch, **kwargs):
        cache.prefetch_stream.wait_stream(torch.cuda.default_stream())
        return prefetch(cache, *args, **kwargs)

    class Generates(Module):
        def predict_step(self, prompts, batch_idx):
            options = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": "offloaded"}
            return self.case.generate(prompts, attention_mask=torch.ones_like(prompts), **options)

    if fixed:
        Cache.prefetch = waiting
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    tokens = {"vocab_size": 512, "eos_token_id": None, "pad_token_id": 0}
    model = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=3, initializer_range=0.2, **sizes, **tokens)
    )
    prompts = DataLoader(torch.randint(1, 512, (48, 32)), 8)
    return finished(predict(guard_for("lightning"), Generates(model), prompts))


FILES_AT_FAULT = {
    timm_prefetch_loader: "loader.py",
    trl_offloads_activations: "activation_offloading.py",
    trl_offloads_from_a_side_stream: "activation_offloading.py",
    torchtune_offloads_activations: "_activation_offloading.py",
    torchao_offloads_the_optimizer: "cpu_offload.py",
    lightning_writes_predictions: "apply_func.py",
    transformers_offloads_its_cache: "cache_utils.py",
}
IN_LIBRARIES = list(FILES_AT_FAULT)
# Their races can reach labels or indices.
for program in (
    timm_prefetch_loader,
    trl_offloads_activations,
    trl_offloads_from_a_side_stream,
    torchtune_offloads_activations,
):
    program.can_fault = True
CASES = [
    *IN_LIBRARIES,
    outside_the_step.trainer_fetches_ahead,  # DALI, pull request 3239
    outside_the_step.average_in_a_callback,  # NeMo, the review of pull request 5169
    outside_the_step.metric_reads_early,  # the PyTorch forum, thread 42353
]
