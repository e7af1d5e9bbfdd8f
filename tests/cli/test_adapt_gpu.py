"""The programs on a CUDA device."""

import pytest
import torch

import ofu
import toys
from programs import rows, run, save_image, summary, write_folder

pytestmark = pytest.mark.gpu


class Overflowing(torch.nn.Module):
    """Its features, and so its logits, are infinite for a white image."""

    def __init__(self):
        super().__init__()
        self.net = toys.network()

    def forward(self, x):
        return self.net[-1](self.net[:-1](x) / (1 - x.amin((1, 2, 3))).sign()[:, None])


@pytest.mark.filterwarnings("ignore::ofu.OfuWarning")
def test_a_logit_that_overflows_costs_its_own_row(toy_folder, tmp_path):
    torch.save(toys.model().state_dict(prefix="net."), tmp_path / "w.pt")
    images = toys.images(torch.zeros(30, dtype=torch.long))
    images[4] = 1
    for i, image in enumerate(images):
        save_image(image, tmp_path / "in" / f"{i}.png")
    model = [f"model={__name__}:Overflowing", f"model.weights={tmp_path / 'w.pt'}", "method=fth"]
    run(
        "adapt",
        *model,
        f"data.root={toy_folder}",
        f"stream.path={tmp_path / 'in'}",
        f"out={tmp_path / 'out'}",
    )
    found, table = summary(tmp_path / "out"), rows(tmp_path / "out" / "predictions.csv")
    assert found["device"] == "cuda:0"
    assert found["prior"][0] > 0.5
    good = [row["sample"] for row in table if float(row["confidence"] or "nan") > 0]
    assert good == [f"{i}.png" for i in range(30) if i != 4]


def test_fine_tuning_follows_the_cpu(tmp_path):
    job = ["data=folder", f"data.root={write_folder(tmp_path / 'data', 90)}", "model.width=4", "fit.lr=1e-4"]
    job += ["trainer.max_epochs=1", "fit.probe=true", "fit.freeze_norm=true"]
    for device in ("cpu", "cuda"):
        run("train", *job, f"trainer.accelerator={device}", "trainer.devices=1", f"out={tmp_path / device}")
    on_cpu, on_gpu = (ofu.load_model(tmp_path / device).metrics["val_loss"] for device in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.02)
    assert on_gpu < 1
