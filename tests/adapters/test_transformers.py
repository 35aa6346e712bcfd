"""A real Hugging Face Trainer. Accelerate keeps global state, so each run has a process."""

import contextlib
import copy
import importlib.util
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import transformers

import syncguard
from syncguard.base import stacks
from syncguard.reporting.console import render_findings
from tests import releases
from tests.cases import bert, differences
from tests.cases.words import sentences, word_tokenizer
from tests.harness import DEVICES, bugs, digest, generator_states, marked_lines, patchable, seed
from tests.processes import in_new_process
from tests.reporting.readback import TensorBoardLog, WandbLog, finish_wandb
from tests.variants import full
from transformers_syncguard import SyncGuard

BATCHES = bert.SIZE // bert.ROWS


class Subclass(transformers.Trainer):
    """As TRL's are: it has its own step and loss, and keeps metrics."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.accuracies, self.steps = [], 0

    def training_step(self, *args, **kwargs):
        self.steps += 1
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return super().training_step(*args, **kwargs)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        self.accuracies.append((output.logits.argmax(1) == inputs["labels"]).float().mean().item())
        return (output.loss, output) if return_outputs else output.loss


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)

    on_substep_end = on_optimizer_step = on_prediction_step = on_log = on_step_end


def with_and_without(device, kind, changes):
    guard, ends = SyncGuard(every_n_steps=1), []
    for each in (guard, None):
        trainer = bert.trainer_for(
            device, kind=kind, eval_strategy="steps", eval_steps=6, **changes
        )
        trainer.add_callback(events := Events())
        if each:
            each.attach(trainer)
        trainer.train()
        logged = [
            {key: value for key, value in row.items() if "loss" in key or "norm" in key}
            for row in trainer.state.log_history
        ]
        parts = {
            "predictions": trainer.predict(bert.Sentences(size=16)).predictions,
            "weights": trainer.model.state_dict(),
            "optimizer": trainer.optimizer.state_dict(),
            "generators": generator_states(),
            "logged": logged,
            "events": events.seen,
            "own": (getattr(trainer, "accuracies", None), getattr(trainer, "steps", None)),
        }
        ends.append({name: digest(part) for name, part in parts.items()})
    return ends, guard.report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        full(transformers.Trainer, {}),
        full(transformers.Trainer, {"gradient_checkpointing": True, "dataloader_num_workers": 2}),
        (Subclass, {"gradient_accumulation_steps": 4, "eval_on_start": True}),
    ],
    ids=["plain", "checkpointing", "subclass"],
)
def test_healthy_bert_is_checked_silent_and_unchanged(kind, changes, device):
    (guarded, plain), report = in_new_process(with_and_without, device, kind, changes)
    assert guarded == plain
    assert not bugs(report) and not report.skipped and not report._coverage.stood_down, report
    assert report._coverage.replayed["train"] == BATCHES, report
    assert report._coverage.replayed.keys() == {"train", "validate", "predict"}
    assert report.cuda_checked == (device == "cuda")


class CaseModel(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, inputs, labels):
        return {"loss": self.case((inputs, labels))}


def causes_under_the_trainer(kind):
    """Returns the kinds and lines that are found with the bug, and in its fixed twin."""
    found = []
    for case in (kind(), kind(fixed=True)):
        rows = [{"inputs": x, "labels": y} for x, y in zip(*case.host_batch(0), strict=True)]
        changes = {
            "bf16": False,
            "gradient_accumulation_steps": 1,
            "per_device_train_batch_size": 8,
        }
        settings = transformers.TrainingArguments(**bert.arguments("cpu", **changes))
        trainer = transformers.Trainer(CaseModel(case), settings, train_dataset=rows * 2)
        guard = SyncGuard(every_n_steps=2, disable=["non-finite"]).attach(trainer)
        trainer.train()
        assert guard.report.checks == 1
        sites = [(each.kind, each.sites[0]) for each in guard.report.findings]
        found.append({(name, site.file, site.line) for name, site in sites})
    return found


def test_causes_of_differences_are_named_and_their_twins_are_silent():
    kinds = [differences.Unseeded, differences.Recomputed, differences.PaddedRows]
    expected = [[{(kind.kind, *line) for line in marked_lines(kind)}, set()] for kind in kinds]
    assert in_new_process(causes_of_each, kinds) == expected


def causes_of_each(kinds):
    return [causes_under_the_trainer(kind) for kind in kinds]


def trl_trainer(method, device):
    import peft
    import trl

    seed()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Qwen2Config(
        vocab_size=50, num_hidden_layers=1, num_key_value_heads=1, pad_token_id=0, **sizes
    )
    config._attn_implementation = "eager"  # the fused backward pass is not deterministic
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "bf16": False}
    options |= {"use_cpu": device == "cpu", "report_to": ["tensorboard", "wandb"]}
    parts = {
        "model": transformers.Qwen2ForCausalLM(config),
        "processing_class": word_tokenizer(50),
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    }
    if method == "sft":
        args = trl.SFTConfig("out", save_strategy="no", **options)
        return trl.SFTTrainer(args=args, train_dataset=sentences("text"), **parts)

    def reward(completions, **_):
        return [text.count("1") / 10 for text in completions]

    args = trl.GRPOConfig(
        "out", save_strategy="no", num_generations=2, max_completion_length=3, **options
    )
    return trl.GRPOTrainer(
        args=args, reward_funcs=reward, train_dataset=sentences("prompt"), **parts
    )


def trl_with_and_without(method, device):
    guard, ends = SyncGuard(every_n_steps=2), []
    for each in (guard, None):
        trainer = trl_trainer(method, device)
        if each:
            each.attach(trainer)
        trainer.train()
        logged = [
            {key: value for key, value in row.items() if not re.search("time|second", key)}
            for row in trainer.state.log_history
        ]
        states = trainer.model.state_dict(), trainer.optimizer.state_dict(), generator_states()
        ends.append((digest(states), digest(logged)))
    assert not stacks.is_users(sys.modules["peft"].__file__)
    return ends, guard.report


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["grpo", full("sft")])
def test_trl_with_lora_is_replayed_at_every_check_and_unchanged(method, device):
    if not importlib.util.find_spec("trl"):
        pytest.skip("needs TRL")
    (guarded, plain), report = in_new_process(trl_with_and_without, method, device)
    assert guarded == plain and not bugs(report)
    assert (report.checks, report.skipped) == (2, {}), report


class Refilled:
    """A collator whose thread keeps writing to each batch, in a field that has no effect."""

    def __call__(self, samples):
        batch = transformers.default_data_collator(samples) | {"spare": torch.zeros(8)}
        threading.Thread(target=self.refill, args=(batch["spare"].numpy(),), daemon=True).start()
        return batch

    def refill(self, buffer):
        for _ in range(2000):
            time.sleep(0.001)
            buffer += 1


class Ignoring(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        time.sleep(0.01)
        return 0 * inputs.pop("spare").sum() + model(**inputs).loss


def with_a_bug(options, changes):
    trainer = bert.trainer_for("cpu", kind=Ignoring, max_steps=4, **changes)
    trainer.data_collator = Refilled()
    guard = SyncGuard(every_n_steps=1, **options).attach(trainer)
    try:
        trainer.train()
    except syncguard.SyncGuardError:
        return "raised", guard.report
    finally:
        if "wandb" in changes.get("report_to", ()):
            finish_wandb()
    return trainer.state.global_step, guard.report


@pytest.mark.parametrize(("policy", "end"), [("warn", 4), ("stop", 1), ("raise", "raised")])
def test_on_finding(policy, end):
    ended, report = in_new_process(with_a_bug, {"on_finding": policy}, {})
    assert ended == end and [each.kind for each in bugs(report)] == ["batch-overwritten"]
    assert list(Path("out/_syncguard").glob("findings-*")) and not Path("syncguard_logs").exists()


def test_it_logs_through_the_trainers_tensorboard_and_wandb():
    in_new_process(with_a_bug, {}, {"report_to": ["tensorboard", "wandb"]})
    (folder,) = {path.parent for path in Path().rglob("events.out.*") if "wandb" not in path.parts}
    board, run = TensorBoardLog(folder), WandbLog(".")
    assert [step for step, _ in board.scalars["train/loss"]] == [1, 2, 3, 4]
    assert board.scalars["syncguard/checks"][-1][1] == 8
    assert {"syncguard/batch-overwritten", "syncguard/summary"} <= board.texts.keys()
    assert [(row["_step"], row["train/global_step"]) for row in run.users_rows()][:4] == [
        (step, step + 1) for step in range(4)
    ]
    assert [row["kind"] for row in run.last_table()] == ["batch-overwritten"]


def resumed(is_guarded):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # for transformers 4.46's random state
    bert.trainer_for("cpu", save_strategy="steps", save_steps=5).train()
    trainer, guard = bert.trainer_for("cpu"), SyncGuard(every_n_steps=1)
    if is_guarded:
        guard.attach(trainer)
    trainer.train("out/checkpoint-5")
    return digest(trainer.model.state_dict()), guard.report.checks


def test_resumed_run_is_unchanged():
    (guarded, checks), (plain, _) = in_new_process(resumed, True), in_new_process(resumed, False)
    assert guarded == plain and checks == BATCHES - 10


def attaching():
    trainer = bert.trainer_for("cpu", max_steps=2, save_strategy="steps", save_steps=1)
    first, second = SyncGuard(every_n_steps=1), SyncGuard(every_n_steps=1)
    names, callbacks = set(vars(trainer)), list(trainer.callback_handler.callbacks)
    first.attach(trainer)
    second.attach(trainer)
    assert second.is_attached(trainer) and not first.is_attached(trainer)
    second.detach(trainer)
    assert set(vars(trainer)) == names and trainer.callback_handler.callbacks == callbacks
    second.attach(trainer)
    trainer.train()
    before = patchable()
    trainer.evaluate()
    assert patchable() == before and copy.deepcopy(trainer.model)
    assert not any(
        b"syncguard" in path.read_bytes().lower() for path in Path("out").glob("ch*/*.json")
    )
    return first.report.checks, second.report.checks


def test_attach_replaces_and_detach_leaves_nothing():
    assert in_new_process(attaching) == (0, 4 + 4)
    with pytest.raises(TypeError, match="attach needs a Trainer, but got int"):
        SyncGuard().attach(3)


def test_guard_among_the_callbacks_is_pointed_to_attach():
    trainer = bert.trainer_for("cpu")
    with pytest.raises(AttributeError, match=re.escape("call SyncGuard().attach(trainer)")):
        transformers.Trainer(trainer.model, trainer.args, callbacks=[SyncGuard()])


def with_gradients_on_two_meshes():
    """Expert parallelism leaves a model's weights on different meshes like this."""
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    trainer = bert.trainer_for("cpu", max_steps=2, gradient_accumulation_steps=1)
    store = torch.distributed.FileStore("store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    for layer, shape in ((trainer.model.classifier, (1,)), (trainer.model.bert.pooler, (1, 1))):
        scale = distribute_tensor(torch.ones(3), init_device_mesh("cpu", shape))
        layer.scale = torch.nn.Parameter(scale)
        layer.register_forward_hook(lambda layer, _, output: output * layer.scale.to_local().mean())
    # Older releases of Accelerate only pass the call on to torch, which cannot span meshes.
    trainer.accelerator.clip_grad_norm_ = torch.nn.utils.clip_grad_norm_
    guard = SyncGuard(every_n_steps=1).attach(trainer)
    trainer.train()
    return guard.report


@pytest.mark.skipif(not hasattr(transformers.Trainer, "_mixed_mesh_grad_norm"), reason="too old")
def test_replays_clip_gradients_as_the_trainer_does():
    report = in_new_process(with_gradients_on_two_meshes)
    assert (report.checks, report.skipped) == (2, {}) and not bugs(report), report


def idle(name, **attributes):
    """The integration's real class with no hooks, since its own library would need an account."""
    hooks = {key: hook for key, hook in vars(transformers.TrainerCallback).items() if "on_" in key}
    kind = type(name, (getattr(transformers.integrations, name),), hooks | {"__del__": bool})
    vars(callback := object.__new__(kind)).update(attributes)
    return callback


def folders_beside_each_uploader():
    def folders(callback, **options):
        os.chdir(tempfile.mkdtemp(dir=home))
        trainer = bert.trainer_for("cpu", max_steps=1)
        SyncGuard(**options).attach(trainer)
        trainer.add_callback(callback)
        trainer.train()
        return {str(path.parent) for path in Path().rglob("summary-rank*")}

    home, inside, outside = os.getcwd(), {"out/_syncguard"}, {"syncguard_logs"}
    assert folders(idle("CometCallback")) == inside
    assert folders(idle("DVCLiveCallback", _log_model=True)) == inside
    os.environ |= {"COMET_LOG_ASSETS": "true", "HF_DAGSHUB_LOG_ARTIFACTS": "1"}
    assert folders(idle("CometCallback")) == folders(idle("DagsHubCallback")) == outside
    assert folders(idle("DVCLiveCallback", _log_model="all")) == outside
    with pytest.warns(UserWarning, match="CometCallback uploads all of output_dir.*out/mine"):
        assert folders(idle("CometCallback"), dirpath="out/mine") == {"out/mine"}


def test_files_stay_out_of_an_output_dir_that_a_callback_uploads():
    in_new_process(folders_beside_each_uploader)


def under_trl(version, device, raises=False):
    releases.use("trl", version)
    import datasets
    import tokenizers
    import trl

    seed()
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=8, **sizes)
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    rows = torch.randint(1, 4096, (48, 256 if device == "cuda" else 8))
    offloads = {"activation_offloading": device == "cuda", "gradient_checkpointing": False}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**bert.arguments(device, **offloads)),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows.tolist()}),
        processing_class=tokenizer,
    )
    guard = SyncGuard(on_finding="raise" if raises else "warn").attach(trainer)
    with pytest.raises(syncguard.SyncGuardError) if raises else contextlib.nullcontext():
        trainer.train()
    return guard.report


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
def test_trl_with_the_fix_is_checked_and_silent(device):
    pytest.importorskip("transformers", "5")
    report = in_new_process(under_trl, "1.14.2", device)
    assert not bugs(report) and report.checks and not report.skipped, report


@pytest.mark.gpu
@pytest.mark.stalls
@pytest.mark.full
def test_trls_activation_offloading_gives_its_race():
    """It stops at the finding, since on a busy GPU this job can end in a device-side assert."""
    report = in_new_process(under_trl, "1.13.0", "cuda", True)
    assert "stream-race" in {each.kind for each in bugs(report)}, report
    assert "/activation_offloading.py:" in render_findings(bugs(report))
