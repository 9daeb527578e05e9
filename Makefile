PYTHON ?= python3
UV ?= .uv/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --python .venv --only-binary :all: --editable ".[web,onnx]"

.PHONY: install demo test lint

install: .venv/installed-dev

demo: .venv/installed
	$(BIN)/photograft demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any Python can fetch uv. Distributions package pip and venv separately, so either one suffices.
.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --only-binary :all: --upgrade --target .uv uv \
		|| { $(PYTHON) -m venv .uv && .uv/bin/pip install --quiet --only-binary :all: uv; }

# uv finds or downloads the interpreter that .python-version names.
.venv/pyvenv.cfg: | $(filter .uv/%,$(UV))
	$(UV) venv .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(filter .uv/%,$(UV))
	$(INSTALL)
	touch $@

.venv/installed-dev: .venv/installed | $(filter .uv/%,$(UV))
	$(INSTALL) --group dev
	touch $@
