"""The scripts in examples/ run, and find what their views share."""

import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["images", "trials", "tokens"])
def test_a_loader_of_ones_own(name, monkeypatch):
    # A loader's workers import the example by its name.
    monkeypatch.syspath_prepend(EXAMPLES / "loaders")
    assert import_module(name).main() > 0.85


def test_a_contrastive_loss_trains_from_yaml_with_its_scheduler(nmca):
    shutil.copytree(EXAMPLES / "contrastive", ".", dirs_exist_ok=True)
    printed = nmca("fit --config contrastive.yaml --trainer.max_steps 100")
    sys.modules.pop("contrastive")
    assert float(printed.split(":")[1].split()[0]) > 0.85
    run = Path("lightning_logs/version_0")
    saved = torch.load(run / "checkpoints/last.ckpt")
    # Half way down the cosine.
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.0015)
    assert saved["nmca"]["training"]["weights"]["log_temperature"] != torch.tensor(0.2).log()
    used = yaml.safe_load((run / "hparams.yaml").read_text())
    assert (used["optimizer"], used["learning_rate"]) == ("Adam, CosineAnnealingLR", 0.003)


def test_a_text_model_takes_its_tokenizers_output(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES / "loaders")
    text = import_module("text")
    words = sorted({word for sentence, _ in text.reports() for word in sentence.split()})
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    transformers.BertTokenizer(vocabulary).save_pretrained("tiny")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=40, intermediate_size=32, **sizes)
    transformers.BertModel(config).save_pretrained("tiny")
    # Its weights are random, and the words are told apart only roughly.
    assert text.main("tiny") > 0.7
