PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
RECIPE := pyproject.toml setup.py constraints.txt $(wildcard $(addprefix alibi_plugin/kernels/native/,*.h *.cpp))

# Each of the many processes that the tests start would compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-quick test-gpu lint benchmark wheelhouse

setup: .venv/installed

demo: .venv/installed
	$(BIN)/alibi-lm demo

test: .venv/installed-dev
	PATH="$$PATH:$(CURDIR)/.venv/llama.cpp/bin" $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-quick: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not slow'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR .ci/run scripts/*.sh examples/*.sh examples/*.sbatch

benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/bidirectional.py
	$(BIN)/python benchmarks/language_model.py
	$(BIN)/python benchmarks/peak.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/prepare.py
	$(BIN)/python benchmarks/variants.py
	$(BIN)/python benchmarks/converted.py

test-gpu: .venv/installed-dev
	$(BIN)/python benchmarks/gpu_report.py

wheelhouse: .venv/installed-dev
	$(BIN)/python scripts/wheelhouse.py "$(or $(HAVE),$(error give the node's packages, as in HAVE=freeze.txt))" $(if $(PYTHONS),--pythons "$(PYTHONS)")

# The second includes the first. fairseq pins omegaconf 2.0.6, whose metadata pip 24.1 and later reject.
.venv/installed .venv/installed-dev: $(RECIPE)
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("Python 3.11 to 3.14 is needed; run make with PYTHON=python3.11")'
	$(BIN)/python -m pip --version > /dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(INSTALL) 'pip==24.0'
	@echo "Installing torch and compiling fairseq, which takes a few minutes."
	$(INSTALL) --constraint constraints.txt --editable '.$(if $(findstring dev,$@),[dev])'
	@# pip would do this on one core, and for other packages' tests too. A few of their files are for another Python.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests?/|/transformers/models/' .venv/lib 2> /dev/null || true
	@touch .venv/installed $@
