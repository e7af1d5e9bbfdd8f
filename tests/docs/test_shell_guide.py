"""The commands in docs/own-models.md, as they are written."""

import re
import shlex

import torch
import torchvision
from safetensors.torch import load_file

import toys
from programs import ROOT, rows, run, save_image, write_folder


def test_the_guide_to_own_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torchvision.models.resnet18(num_classes=3)
    torch.save(model.state_dict(), "weights.pt")
    write_folder(tmp_path / "labelled", 9)
    blocks = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/own-models.md").read_text(encoding="utf-8"), re.DOTALL
    )
    for i, block in enumerate(blocks):
        save_image(toys.VAL[0][i], tmp_path / "incoming" / f"{i}.png")
        for program, *arguments in map(shlex.split, block.replace("\\\n", "").splitlines()):
            run(program.removeprefix("ofu-"), *arguments)
    assert [row["sample"] for row in rows("runs/live/predictions.csv")] == ["0.png", "1.png"]
    assert (tmp_path / "runs/live/report.html").is_file()
    exported = load_file("adapted.safetensors")
    assert not torch.equal(exported["fc.bias"], model.fc.bias)
    model.load_state_dict(exported)
