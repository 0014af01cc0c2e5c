# Every target sets up what it needs, inside .venv and build/.
PYTHON ?= python3
PROMPT ?= Why is the sky blue?
BIN := .venv/bin
# A file's tests share servers and models, so each file stays in one process.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
NATIVE := $(shell find native -name '*.cpp' -o -name '*.h')
CPP := $(NATIVE) $(shell find tests/native -name '*.cpp' -o -name '*.h')
INSTALL_EDITABLE := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install --quiet \
	--no-build-isolation --config-settings build-dir=build/native \
	--config-settings install.strip=false --editable

.PHONY: run test test-all agents lint format dist bench bench-gpu clean

run: .venv/.forerun
	$(BIN)/forerun generate "$(PROMPT)"

test: .venv/.forerun .venv/.group-test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: .venv/.forerun .venv/.extras .venv/.group-slow agents
	$(PYTEST) $(ARGS)

# Codex and opencode, for the slow tests, which skip them on a machine without npm.
agents: $(if $(shell command -v npm),build/agents/.installed)

lint: .venv/.forerun .venv/.extras .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for system in darwin win32; do \
		$(BIN)/mypy --platform $$system --cache-dir build/mypy-$$system --follow-imports skip \
			--no-warn-return-any src/forerun/_system.py || exit; \
	done
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.group-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)
	$(BIN)/ruff check --fix .

# The wheel is built from the sdist, which shows that the sdist is complete.
dist: .venv/.group-dist
	rm -rf dist
	$(BIN)/python -m build

bench: .venv/.forerun .venv/.group-test .venv/.group-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: .venv/.forerun .venv/.group-test .venv/.group-bench
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv build dist

.venv/.created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.PRECIOUS: .venv/.group-%
.venv/.group-%: pyproject.toml .venv/.created
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

.venv/.forerun: .venv/.group-build CMakeLists.txt native/toolchain.cmake $(NATIVE)
	$(INSTALL_EDITABLE) .
	touch $@

# For the slow tests, and for mypy, which reads their types.
.venv/.extras: .venv/.group-test | .venv/.forerun
	$(INSTALL_EDITABLE) ".[onnx,executorch,ray]"
	touch $@

# Without install scripts, since opencode's runs it outside the tests' network namespace.
build/agents/.installed: tests/agents/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@
