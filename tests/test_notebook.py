"""From a real Jupyter kernel, whose cells are in no file."""

import textwrap

import pytest
from jupyter_client.manager import start_new_kernel

from syncguard.reporting.files import read_folder
from tests.harness import bugs
from tests.variants import each

LINE = "loss = torch.nn.functional.cross_entropy(model(inputs), labels)"
MODEL = f"""
    import torch
    model = torch.nn.Linear(8, 3).to(DEVICE)

    def loss_of(model, batch):
        inputs, labels = (each.to(DEVICE) for each in batch)
        {LINE}
        return loss

    data = [(torch.randn(4, 8), torch.tensor([0, 1, 2, 3 if i == 7 else 0])) for i in range(12)]
"""
TRAINING = {
    "lightning": """
        import lightning.pytorch as pl
        from lightning_syncguard import SyncGuard

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def training_step(self, batch, batch_idx):
                return loss_of(self.model, batch)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        guard = SyncGuard()
        trainer = pl.Trainer(devices=1, max_epochs=1, logger=False, callbacks=[guard])
        trainer.fit(Module(), torch.utils.data.DataLoader(data, batch_size=None))
    """,
    "ignite": """
        from ignite.engine import Engine
        from ignite_syncguard import SyncGuard

        engine = Engine(lambda engine, batch: loss_of(model, batch).backward())
        guard = SyncGuard().attach(engine)
        engine.run(data)
    """,
}


@pytest.fixture
def cell(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)

    def run(code):
        outputs = []
        reply = client.execute_interactive(
            textwrap.dedent(code),
            timeout=200,
            output_hook=lambda out: outputs.append(out["content"]),
        )
        return reply["content"], outputs

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.gpu
@pytest.mark.stalls
@pytest.mark.full
@each("framework", TRAINING)
def test_crash_is_explained_with_the_cells_text(framework, cell):
    cell("DEVICE = 'cuda'")
    cell(MODEL)
    reply, _ = cell(TRAINING[framework])
    (finding,) = bugs(read_folder("syncguard_logs"))
    assert (finding.batch_index, finding.sites[0].source) == (7, LINE)
    assert finding.evidence["tried"][-1].endswith(("the fault came back", "of 20 s")), finding
    assert finding.message in "".join(reply["traceback"])


def test_capsule_keeps_the_cells_text_and_the_report_shows_as_a_page(cell):
    cell("DEVICE = 'cpu'")
    cell(MODEL)
    _, outputs = cell("""
        import pathlib, syncguard
        from syncguard.retry import capsule
        from syncguard.retry import launcher
        from syncguard.runtime.recent import weight_backup

        contents = capsule.Contents(lambda batch: loss_of(model, batch), data[7])
        path = capsule.write(pathlib.Path(), contents, weight_backup.WeightBackup())
        print(launcher.run(path, None, 120).fault["source"])
        syncguard.check(loss_of, model, data[0])
    """)
    assert any(LINE in output.get("text", "") for output in outputs), outputs
    (page,) = [output["data"]["text/html"] for output in outputs if "data" in output]
    assert "NO CUDA WORK WAS CHECKED" in page
