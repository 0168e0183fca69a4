PYTHON ?= python3
# `make VENV= gpu` uses the active environment instead of .venv.
VENV ?= .venv
RUN = $(if $(VENV),$(VENV)/bin/python,$(PYTHON)) -m
INSTALLED = $(if $(VENV),$(VENV)/.installed)
# Passed to each benchmark, such as BENCH="--data data/mine".
BENCH ?=

.PHONY: demo test lint gpu install

demo: install
	$(RUN) mome_launch train demo
	@$(if $(VENV),echo "Run \`source $(VENV)/bin/activate\` first.")

test: install
	$(RUN) pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(if $(VENV),$(VENV)/bin/)lint-imports --no-cache

gpu: install
	$(RUN) pytest -q -n auto --maxprocesses 12 --maxschedchunk 1 --require-gpu -k "not spills" \
		tests/gpu tests/kernels tests/test_layer.py
	$(RUN) mome_launch bench train d12_base d12_mome_c1_m6 d12_mome_c1_m12 $(BENCH)
	$(RUN) mome_launch bench kernel $(BENCH)
	$(RUN) mome_launch bench decode $(BENCH)

install: $(INSTALLED)

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
