PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
RECIPE := pyproject.toml setup.py constraints.txt $(wildcard $(addprefix alibi_plugin/attention/backends/native/,*.h *.cpp))

.PHONY: setup demo test test-gpu lint benchmark

setup: .venv/installed

demo: .venv/installed
	$(BIN)/alibi-lm demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR .ci/run scripts/*.sh examples/*.sh examples/*.sbatch

benchmark: .venv/installed
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/language_model.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/prepare.py
	$(BIN)/python benchmarks/variants.py

test-gpu: .venv/installed-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device")'
	$(BIN)/pytest -m gpu
	for dtype in float16 bfloat16; do $(BIN)/python benchmarks/attention.py --device cuda --dtype $$dtype || exit; done
	$(BIN)/python benchmarks/language_model.py --device cuda

# fairseq pins omegaconf 2.0.6, whose metadata pip 24.1 and later reject.
.venv/installed: $(RECIPE)
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("Python 3.11 to 3.14 is needed; run make with PYTHON=python3.11")'
	$(BIN)/python -m pip --version > /dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(INSTALL) 'pip==24.0'
	@echo "Installing torch and compiling fairseq, which takes a few minutes."
	$(INSTALL) --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	@touch $@
