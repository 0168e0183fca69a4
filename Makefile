PYTHON ?= python3
# `make VENV= gpu` uses the active environment instead of .venv.
VENV ?= .venv
RUN = $(if $(VENV),$(VENV)/bin/python,$(PYTHON)) -m
INSTALLED = $(if $(VENV),$(VENV)/.installed)
# A file's tests share fixtures, so one worker runs them all. tests/conftest.py orders the files.
BY_FILE = --dist loadfile --no-loadscope-reorder
# Passed to each benchmark, such as BENCH="--data data/mine".
BENCH ?=

.PHONY: demo test test-all lint gpu targets install

demo: install
	$(RUN) mome_launch train demo
	@$(if $(VENV),echo "Run \`source $(VENV)/bin/activate\` first.")

# Each feature once.
test: install
	$(RUN) pytest -q -n auto --maxprocesses 4 $(BY_FILE) -m "not slow"

# Every test once. Many of the slow ones wait for other processes, so three workers keep two cores busy.
test-all: test
	$(RUN) pytest -q -n 3 $(BY_FILE) -m slow

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(if $(VENV),$(VENV)/bin/)lint-imports --no-cache

gpu: install
	$(RUN) pytest -q -n auto --maxprocesses 12 --maxschedchunk 1 --require-gpu -k "not spills" \
		tests/gpu tests/kernels tests/core/test_layer.py tests/core/test_device.py tests/core/test_fp8.py \
		tests/core/test_sharded_embedding.py tests/core/test_sharded_embedding_ranks.py::test_the_example_equals_one_process
	$(RUN) mome_launch bench train d12_base d12_mome_c1_m6 d12_mome_c1_m12 --no-hidden $(BENCH)
	$(RUN) mome_launch bench kernel $(BENCH)
	$(RUN) mome_launch bench update
	$(RUN) mome_launch bench decode $(BENCH)

# The other GPU rows of docs/performance.md.
targets: install
	$(RUN) mome_launch bench train d12_base d12_mome_c1_m6 $(BENCH)
	$(RUN) mome_launch bench train d12_base d12_engram d12_engram_host --after 200 $(BENCH)
	$(RUN) mome_launch bench train d24_mome_100b --train.micro_rows 8 --no-hidden $(BENCH)
	$(RUN) mome_launch bench train d24_mome_100b --train.micro_rows 8 --train.fp8 true --no-hidden $(BENCH)
	$(RUN) mome_launch bench train d24_moe_mome_100b --no-hidden $(BENCH)
	$(RUN) mome_launch bench score d24_vembedding d24_mome --train.batch_rows 32 $(BENCH)
	$(RUN) mome_launch bench decode 350m_base 350m_mome_a2_5 --memory.layers 1,15 $(BENCH)
	$(RUN) mome_launch bench decode 0p6b_base 0p6b_mome_a2_8 --memory.layers 1,15 $(BENCH)
	$(RUN) mome_launch bench decode 4b_base 4b_mome_a2_8 --memory.layers 1,15 $(BENCH)
	$(RUN) mome_launch bench decode 8b_base 8b_mome_a2_8 --memory.layers 1,15,29 $(BENCH)
	$(RUN) mome_launch bench decode 0p6b_base 0p6b_mome_a2_8 $(BENCH)
	$(RUN) mome_launch bench decode 4b_base 4b_mome_a2_8 $(BENCH)

install: $(INSTALLED)

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
