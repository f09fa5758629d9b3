# After changing PYTHON or STACK, remove .venv.
PYTHON ?= python3
# cuda where a GPU answers, and cpu elsewhere.
STACK ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
LOCK := locks/$(STACK).txt
VENV := .venv/.installed
DEMO := runs/demo
# Many tests start two workers, which would want a GPU each.
ON_ONE_CORE := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
# Each test starts processes of its own, which would all compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-standin test-slow test-gpu bench lint docs install tools locks

demo: $(VENV)
	rm -rf $(DEMO)
	$(BIN)/funnelrank simulate --rows 400000 --out $(DEMO)/train
	$(BIN)/funnelrank simulate --rows 100000 --out $(DEMO)/valid --seed 1
	$(BIN)/funnelrank simulate --rows 100000 --out $(DEMO)/test --seed 2
	$(BIN)/funnelrank train examples/shop/job.yaml
	$(BIN)/funnelrank evaluate $(DEMO)/run $(DEMO)/test
	$(BIN)/funnelrank predict $(DEMO)/run $(DEMO)/test --out $(DEMO)/predictions.parquet --keep true_click --keep true_conversion
	@$(BIN)/python examples/shop/show.py $(DEMO)/predictions.parquet

test: lint docs tools test-standin
	$(ON_ONE_CORE) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Runs the GPU tests that match $(1) on eight stand-in cards. Most of them use one.
# Status 77 means that this machine cannot run the stand-in, which is a failure only in CI.
rehearse = $(ON_ONE_CORE) $(BIN)/python -m tests.gpu.standin 8 \
	$(BIN)/pytest --numprocesses 2 -m 'gpu and not real_gpu and $(1)' tests/gpu || { test $$? = 77 && test -z "$$CI"; }

test-standin: $(VENV)
	$(call rehearse,not slow)

test-slow: $(VENV) tools
	$(ON_ONE_CORE) $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not gpu'
	$(call rehearse,slow)

test-gpu: $(VENV)
	$(BIN)/pytest -m 'gpu and not standin' tests/gpu

# The speed benchmarks. Run them with nothing else running. `python -m benchmarks.quality` is apart.
bench: $(VENV) tools
	for name in lookup stream train structures scaling scale serving state monitor intake saving prepare counters; do \
	  $(BIN)/python -m benchmarks.$$name || exit; done

lint: $(VENV)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a searchable site, in site/. A broken link is an error.
docs: $(VENV)
	$(BIN)/zensical build --strict --clean

install: $(VENV)

$(BIN)/pip:
	@scripts/create-venv $(PYTHON)

# PyPI's torch is a CUDA build, and brings NVIDIA's libraries, which only the CUDA lock pins. A CPU build brings none.
# The rest comes with --no-deps, or torchrec would pull in FBGEMM's CUDA build.
$(VENV): $(LOCK) pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint locks/cuda.txt torch
	$(BIN)/pip install --quiet --no-deps --requirement $(LOCK)
	@# In the default mode, a Python started beside the clone would import the clone's folder as an empty package.
	$(BIN)/pip install --quiet --no-deps --config-settings editable_mode=compat --editable .
	touch $@

# The servers and other programs that the tests run.
tools:
	@scripts/fetch-tools

# Needs uv. The CPU lock leaves out what only torch's CUDA build needs.
# The pins are chosen for the oldest supported Python. The loop checks that each has a wheel for the newer ones too.
COMPILE := uv pip compile pyproject.toml --quiet --no-header --no-annotate \
	--python-platform x86_64-manylinux_2_28 --only-binary :all: \
	--extra delta --extra iceberg --extra prepare --extra ray --extra serve --extra tensorboard \
	--extra tune --extra xgboost --extra dev
locks:
	$(COMPILE) --python-version 3.11 --extra cuda --output-file locks/cuda.txt
	{ $(COMPILE) --python-version 3.11 --extra cpu --constraint locks/cuda.txt | grep -Ev '^(nvidia-|cuda-|triton=)'; \
	  grep '^torchrec=' locks/cuda.txt; } | LC_ALL=C sort > locks/cpu.txt
	for version in 3.12 3.13 3.14; do \
	  $(COMPILE) --python-version $$version --extra cuda --constraint locks/cuda.txt | diff locks/cuda.txt - && \
	  $(COMPILE) --python-version $$version --extra cpu --constraint locks/cpu.txt >/dev/null || exit; done
