# Every target sets up what it needs in $(VENV). Only make and Python 3.11 or later must be there.
PYTHON ?= python3
VENV ?= .venv
# Passed on to pytest by `test`, and to the benchmark by `benchmark` and `tpu`.
ARGS ?=

RUN := "$(VENV)/bin/python"
INSTALL := $(RUN) -m pip install --quiet --disable-pip-version-check
# The extra for this machine's NVIDIA GPU, "old" if its driver is too old for any, or nothing if there is no GPU.
# CUDA 13 needs driver 580 and compute capability 7.5; CUDA 12 needs driver 525.
CUDA_EXTRA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '/^[0-9]/ { print ($$1 + 0 < 525 ? "old" : $$1 + 0 < 580 || $$2 + 0 < 7.5 ? "cuda12" : "cuda"); exit }')
at_least = -c 'import sys; sys.exit(sys.version_info < (3, $(1)))'
# Make cannot name a file whose path has a space unless the space is escaped.
STAMP := $(subst $(subst ,, ),\ ,$(VENV))/.installed

.PHONY: demo docs test benchmark tpu
.NOTPARALLEL:

demo: $(STAMP)-library
	$(RUN) -m rtcwm_jax

# The workers share one GPU, so none may claim it whole, and its largest tests take turns. On a CPU, neighbouring
# tests stay in one worker, since they share compilations.
test: $(STAMP)-test
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(RUN) -m pytest -n auto --maxprocesses 8 \
		--dist $(if $(CUDA_EXTRA),loadgroup,worksteal) \
		-m 'not (slow or notebooks or gpu_compiler or gpu_interpreter or tpu_compiler)' tests parity $(ARGS)

docs: $(STAMP)-docs
	$(RUN) -m sphinx --quiet --fail-on-warning --fresh-env docs site
	@echo "Open site/index.html"

benchmark: $(STAMP)-peers
	$(RUN) -m benchmarks $(ARGS)

# One process at a time can hold a TPU. The benchmark runs even if a test fails.
tpu: $(STAMP)-tpu
	JAX_PLATFORMS=tpu,cpu $(RUN) -m pytest tests parity; tests=$$?; \
	JAX_PLATFORMS=tpu,cpu $(RUN) -m benchmarks $(ARGS) && exit $$tests

$(STAMP)-library: pyproject.toml
	@test -x $(RUN) || "$(PYTHON)" $(call at_least,11) || \
		{ echo "PYTHON must be Python 3.11 or later, got '$(PYTHON)'. Try: make PYTHON=python3.12" >&2; exit 1; }
	$(RUN) -m pip --version >/dev/null 2>&1 || "$(PYTHON)" -m venv "$(VENV)"
	@if [ -z "$(CUDA_EXTRA)" ]; then target=.; \
	elif [ "$(CUDA_EXTRA)" = old ]; then target=.; echo "The NVIDIA GPU needs driver 525 or later, so this runs on the CPU." >&2; \
	elif $(RUN) $(call at_least,12); then target='.[$(CUDA_EXTRA)]'; \
	else target=.; echo "The NVIDIA GPU needs Python 3.12 or later, so this runs on the CPU." \
		"To use the GPU: make PYTHON=python3.12 VENV=.venv312" >&2; fi; \
	echo "Installing $$target into $(VENV)"; $(INSTALL) --editable "$$target"
	@touch "$@"

$(STAMP)-docs $(STAMP)-test: $(STAMP)-library
	$(INSTALL) --editable '.[$(lastword $(subst -, ,$@))]'
	@touch "$@"

$(STAMP)-peers: $(STAMP)-library
	$(if $(filter cuda%,$(CUDA_EXTRA)),$(INSTALL) --editable '.[peers]')
	@touch "$@"

$(STAMP)-tpu: $(STAMP)-test
	@$(RUN) $(call at_least,12) || \
		{ echo "A TPU needs Python 3.12 or later. Try: make tpu PYTHON=python3.12 VENV=.venv312" >&2; exit 1; }
	$(INSTALL) --editable '.[tpu]'
	@touch "$@"
