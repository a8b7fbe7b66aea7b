# Every target sets up what it needs in .venv. `make PYTHON=...` picks the interpreter.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
BIOME_VERSION := 2.4.10
BIOME := .devices/biome-$(BIOME_VERSION)/bin/biome
OLDEST_ORT := 1.24.1
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
C_FILES := $(wildcard graphkiln/backend/native/c/*.[ch] tests/backend/native/*.c tests/backend/native/reduced/*.c)
COMPILE := $(BIN)/python -m compileall -q graphkiln workers service cli

export ORT_DISABLE_TELEMETRY := 1
# Tests start hundreds of interpreters, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo devices tools loaders lowest test test-all test-quick test-gpu fuzz lint format stubs docs vendor bench clean

run: .venv/installed digits.onnx
	@$(BIN)/graphkiln serve --data-dir .data $(ARGS)

demo: .venv/installed
	@$(BIN)/python examples/demo.py

# What the tests of the webgpu and openvino targets, and of the oldest ONNX Runtime, need. It takes
# micromamba, and Linux.
devices: .devices/lavapipe/installed .devices/openvino/installed .devices/oldest/installed

# grpcurl, docker-compose, SeaweedFS and ONNX Runtime's C header, for the tests. It takes micromamba too.
tools: .devices/tools/installed .devices/onnxruntime/installed

# optimum, sentence-transformers and onnxruntime-genai, which tests and benchmarks load exports with.
loaders: .devices/loaders/installed

# The demo, on the lowest version that pyproject.toml allows of each dependency.
lowest: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .devices/lowest
	$(BIN)/uv pip install --quiet --python .devices/lowest --resolution lowest-direct -e .
	.devices/lowest/bin/python examples/demo.py

# Four processes, as the tests of the service mostly wait.
test: .venv/installed-dev
	$(BIN)/python -m pytest -n 4 --dist worksteal -m "not exhaustive" $(ARGS)

test-all: .venv/installed-dev
	$(BIN)/python -m pytest -n 4 --dist worksteal $(ARGS)

# The library alone: no service, command line, browser, device or installation.
test-quick: SLOW = loaders service workers client cli tools/test_page.py targets/test_devices.py \
	test_docs.py test_install.py test_release.py
test-quick: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow and not exhaustive" $(SLOW:%=--ignore=tests/%) $(ARGS)

# The tests that need an NVIDIA GPU. Without one it fails, before it installs anything large.
test-gpu: .venv/installed-dev
	@$(BIN)/python -m tests.gpu driver
	@$(MAKE) --no-print-directory .devices/cuda/installed
	@.devices/cuda/bin/python -m tests.gpu target
	.devices/cuda/bin/python -m pytest -m gpu tests/targets $(ARGS)

# Random graphs, compiled with verification off. `make fuzz ARGS=--help` lists the options.
fuzz: .venv/installed-dev
	$(BIN)/python -m tests.conformance.fuzz $(ARGS)

# The page's scripts are checked by Biome, which takes micromamba.
lint: .venv/installed-dev $(BIOME)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python proto/generate.py --check
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/python .ci/lint_c.py
	$(BIOME) check --error-on-warnings

format: .venv/installed-dev $(BIOME)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)
	$(BIOME) check --write

stubs: .venv/installed-dev
	$(BIN)/python proto/generate.py

docs: .venv/installed-dev
	$(BIN)/python docs/generate.py

# The page's one library is kept in the package, so that installing needs no npm. It takes npm.
vendor: TO = graphkiln/tools/assets/vendor
vendor:
	file=$$(npm pack --silent @dagrejs/dagre@3.1.5) \
		&& tar -xzOf $$file package/dist/dagre.min.js | grep -v '^//# sourceMap' > $(TO)/dagre.min.js \
		&& tar -xzOf $$file package/LICENSE > $(TO)/dagre.LICENSE && rm $$file

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .devices .mypy_cache .pytest_cache .ruff_cache .hypothesis .fuzz digits.onnx

digits.onnx: examples/digits.py | .venv/installed
	@$(BIN)/python examples/digits.py $@

$(BIOME):
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D:/bin=) --channel conda-forge \
		biome=$(BIOME_VERSION)

# After Biome if both are asked for, as micromamba locks its cache.
.devices/lavapipe/installed: | $(if $(filter lint,$(MAKECMDGOALS)),$(BIOME))
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge mesa-lavapipe
	@touch $@

# After lavapipe for the same reason.
.devices/tools/installed: | $(filter devices,$(MAKECMDGOALS))
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge grpcurl docker-compose \
		seaweedfs
	@touch $@

# Only its headers are used. The test compares the size of a struct, so the version is fixed.
.devices/onnxruntime/installed: | .devices/tools/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --no-deps \
		'onnxruntime-cpp=1.24.2=*cpu'
	@touch $@

# onnxruntime-openvino has the same files as onnxruntime, so it needs an environment of its own.
.devices/openvino/installed: PIP = $(BIN)/python -m pip --python $(@D)/bin/python --quiet
.devices/openvino/installed: .venv/created pyproject.toml constraints.txt
	@$(BIN)/python -m venv --clear --without-pip $(@D)
	$(PIP) install -c constraints.txt -e .
	$(PIP) uninstall --yes onnxruntime
	$(PIP) install -c constraints.txt onnxruntime-openvino
	@touch $@

# So does onnxruntime-gpu.
.devices/cuda/installed: PIP = $(BIN)/python -m pip --python $(@D)/bin/python --quiet
.devices/cuda/installed: .venv/created pyproject.toml constraints.txt
	@$(BIN)/python -m venv --clear --without-pip $(@D)
	$(PIP) install -c constraints.txt -e '.[dev]'
	$(PIP) uninstall --yes onnxruntime
	$(PIP) install -c constraints.txt 'onnxruntime-gpu[cuda,cudnn]'
	@touch $@

# A deployment host: numpy, and the oldest ONNX Runtime that pyproject.toml allows.
.devices/oldest/installed: .venv/created
	@$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python --quiet install numpy onnxruntime==$(OLDEST_ORT)
	@touch $@

# They need PyTorch, and versions of other libraries that graphkiln's own tests do not.
.devices/loaders/installed: .venv/created tests/loaders/requirements.txt
	@$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python --quiet install --no-compile \
		-r tests/loaders/requirements.txt
	@touch $@

# Debian's Python has no ensurepip unless python3-venv is installed; its own pip can stand in.
.venv/created:
	@test -n "$(PYTHON)" || { echo "graphkiln needs Python 3.11 or newer"; exit 1; }
	@$(PYTHON) -m venv .venv >/dev/null 2>&1 || { $(PYTHON) -m venv --without-pip .venv \
		&& $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; } \
		|| { echo "cannot make a virtual environment: install Python's venv module"; exit 1; }
	@touch $@

.venv/installed: .venv/created pyproject.toml constraints.txt
	@echo "Installing graphkiln into .venv"
	@$(INSTALL) -e .
	@$(COMPILE)
	@touch $@

.venv/installed-dev: .venv/created pyproject.toml constraints.txt
	@echo "Installing graphkiln and its test tools into .venv"
	@$(INSTALL) -e '.[dev]'
	@$(COMPILE)
	@touch .venv/installed $@
