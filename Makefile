PYTHON ?= python3
# cuda where a GPU answers, and cpu elsewhere. After changing it, remove .venv.
STACK ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
LOCK := locks/$(STACK).txt
VENV := .venv/.installed
DEMO := runs/demo
# Many tests start two workers, which would want a GPU each.
ON_ONE_CORE := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=
# Each test starts processes of its own, which would all compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-gpu bench lint docs install tools locks

demo: $(VENV)
	rm -rf $(DEMO)
	$(BIN)/funnelrank simulate --rows 400000 --out $(DEMO)/train
	$(BIN)/funnelrank simulate --rows 100000 --out $(DEMO)/valid --seed 1
	$(BIN)/funnelrank simulate --rows 100000 --out $(DEMO)/test --seed 2
	$(BIN)/funnelrank train examples/shop/job.yaml
	$(BIN)/funnelrank evaluate $(DEMO)/run $(DEMO)/test
	$(BIN)/funnelrank predict $(DEMO)/run $(DEMO)/test --out $(DEMO)/predictions.parquet --keep true_click --keep true_conversion
	@$(BIN)/python examples/shop/show.py $(DEMO)/predictions.parquet

test: lint tools
	$(ON_ONE_CORE) $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: $(VENV) tools
	$(ON_ONE_CORE) $(BIN)/pytest -m slow

test-gpu: $(VENV)
	$(BIN)/pytest -m gpu tests/gpu

# The speed benchmarks. Run them with nothing else running. `python -m benchmarks.quality` is apart.
bench: $(VENV) tools
	for name in lookup stream train structures scaling scale serving monitor intake saving prepare; do \
	  $(BIN)/python -m benchmarks.$$name || exit; done

lint: $(VENV)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a searchable site, in site/. A broken link is an error.
docs: $(VENV)
	$(BIN)/mkdocs build --strict

install: $(VENV)

# torch brings what its own build needs. The rest comes with --no-deps, or torchrec would pull in FBGEMM's CUDA build.
$(VENV): $(LOCK) pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint $(LOCK) torch
	$(BIN)/pip install --quiet --no-deps --requirement $(LOCK)
	@# In the default mode, a Python started beside the clone would import the clone's folder as an empty package.
	$(BIN)/pip install --quiet --no-deps --config-settings editable_mode=compat --editable .
	touch $@

# The servers that the tests run against, as PROGRAM:PACKAGE. One that is on PATH will do.
TOOLS := weed:seaweedfs prometheus:prometheus etcd:etcd kube-apiserver:kubernetes-server kubectl:kubernetes-client \
	kustomize:kustomize
tools:
	@missing=$$(for tool in $(TOOLS); do \
	  test -x .tools/bin/$${tool%:*} || command -v $${tool%:*} >/dev/null || printf '%s ' $${tool#*:}; done); \
	test -z "$$missing" || { \
	  command -v micromamba >/dev/null || { \
	    echo "The tests need $$missing(conda-forge's names). Put them on PATH, or install micromamba and run 'make tools'." >&2; exit 1; }; \
	  micromamba $$(test -d .tools/conda-meta && echo install || echo create) --yes --quiet --prefix $(CURDIR)/.tools \
	    --override-channels --channel conda-forge $$missing; }
	@# conda-forge has no hey, and its Prometheus comes without promtool. Debian's are unpacked, since installing Prometheus would start a server.
	@for tool in promtool:prometheus hey:hey; do program=$${tool%:*} package=$${tool#*:}; \
	  test -x .tools/bin/$$program || command -v $$program >/dev/null || ( \
	    mkdir -p .tools/bin .tools/debian && cd .tools/debian && apt-get download -qq $$package && \
	    dpkg-deb --extract $${package}_*.deb . && cp usr/bin/$$program ../bin/ ) || { \
	    echo "The tests need $$program, from Debian's $$package. Put it on PATH, or run 'apt-get update' and 'make tools'." >&2; exit 1; }; done

# Needs uv. The CPU lock leaves out what only torch's CUDA build needs.
COMPILE := uv pip compile pyproject.toml --quiet --no-header --no-annotate --python-version 3.11 \
	--python-platform x86_64-manylinux_2_28 \
	--extra prepare --extra ray --extra serve --extra tensorboard --extra tune --extra xgboost --extra dev
locks:
	$(COMPILE) --extra cuda --output-file locks/cuda.txt
	{ $(COMPILE) --extra cpu --constraint locks/cuda.txt | grep -Ev '^(nvidia-|cuda-|triton=)'; \
	  grep '^torchrec=' locks/cuda.txt; } | LC_ALL=C sort > locks/cpu.txt
