PYTHON ?= python3
BIN := .venv/bin
RUN := lightning_logs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install demo test lint docs

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/nmca fit --model NMCA --data Digits --trainer.default_root_dir $(RUN)
	$(BIN)/nmca test --data Digits --trainer.default_root_dir $(RUN) \
		--ckpt_path $(RUN)/lightning_logs/version_0/checkpoints/best.ckpt
	$(BIN)/nmca analyze --data Digits --out $(RUN)/analysis
	@echo "To see the training curves: $(BIN)/tensorboard --logdir lightning_logs"
	@echo "Open the report in a browser: $(RUN)/analysis/report.html"

# The tests' matrices are small, so processes gain more than threads.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/docs-installed: .venv/installed
	$(BIN)/pip install --quiet --editable ".[docs]"
	touch $@

# A fresh build, since Sphinx does not repeat the warnings of pages that have not changed.
docs: .venv/docs-installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/site
	@echo "Open the manual in a browser: build/site/index.html"
