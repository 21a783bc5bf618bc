import pytest
from lightning import Callback

from nmca_lightning import SharedComponents, progress
from nmca_lightning.datamodules import Synthetic
from nmca_lightning.progress import Progress

FIT = "fit --model DCCA --model.hidden [4] --data Synthetic --data.n_samples 50"


@pytest.mark.parametrize("terminal", [False, True])
def test_nested_work_shares_one_line_without_cursor_codes(screen, terminal):
    stderr = screen(terminal)
    with Progress("Outer"), Progress("Inner") as inner, Progress(shown=False), Progress("Hidden"):
        inner.update()
        stderr.wait_for("Outer | Inner: stage 1")
    shown = stderr.getvalue()
    assert not {"\x1b", "\n" if terminal else "\r"} & set(shown)
    assert "Hidden" not in shown
    if terminal:
        *lines, blank, _ = shown.split("\r")
        assert blank == " " * max(map(len, lines))


def test_quick_work_shows_nothing(screen, monkeypatch):
    stderr = screen()
    monkeypatch.setattr(progress, "_DELAY", 3600)
    with Progress("Quick") as work:
        work.update()
    assert not stderr.getvalue()


def test_a_trained_estimator_shows_its_steps_and_stops_when_it_fails(screen, capsys):
    stderr = screen()

    class Fail(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                stderr.wait_for("Training: epoch 1, step 2 of 5")
                raise ZeroDivisionError

    options = {"max_steps": 5, "callbacks": [Fail()]}
    with pytest.raises(ZeroDivisionError):
        SharedComponents(1, "dcca", trainer_options=options).fit(Synthetic(50).data)
    assert not progress._open
    assert not capsys.readouterr().out


def test_the_command_line_prints_only_its_results_unless_given_a_bar(nmca):
    printed = nmca(f"{FIT} --trainer.max_steps 2 --trainer.logger false")
    assert [line.split()[0] for line in printed.splitlines()] == ["Held-out", "Saved", "Saved"]
    assert not progress._open
    bar = "--trainer.callbacks TQDMProgressBar --trainer.logger false"
    assert "Epoch 0" in nmca(f"{FIT} --trainer.max_steps 2 {bar}")
