# Every target sets up what it needs in .venv. Python 3.14 or later, Rust 1.100 and a C compiler must be installed.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
CORE_SOURCES := Cargo.toml Cargo.lock $(shell find rust/*/src -name '*.rs') $(wildcard rust/*/Cargo.toml)
CRATES := Cargo.toml rust/fuzz/Cargo.toml benches/core/Cargo.toml
# Its peer needs cmake and a C++ compiler, so only CI lints it.
CRATES += $(if $(CI),benches/render/Cargo.toml)
FUZZ_SECONDS ?= 300
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test lint wheel test-wheel bench fuzz

demo: .venv/release.built
	$(BIN)/python -m kvconductor demo $(ARGS)

test: lint test-wheel
	cargo test --locked --profile quick --workspace --exclude kvconductor-bindings
	$(BIN)/pytest

lint: .venv/tools .venv/quick.built
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest kvconductor._core --mypy-config-file pyproject.toml
	for crate in $(CRATES); do \
		cargo fmt --all --check --manifest-path $$crate && \
		cargo clippy --locked --workspace --all-targets --manifest-path $$crate -- -D warnings || exit; \
	done

wheel: .venv/tools
	rm -rf dist
	$(BIN)/maturin build --release --locked --out dist

# The wheel alone, in an empty environment outside the checkout.
test-wheel: wheel
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && cd $$scratch && \
		$(PYTHON) -m venv env && env/bin/pip install --quiet $(CURDIR)/dist/*.whl && \
		env/bin/kvconductor demo --seconds 1

# The run has no network, so all is fetched first. Dynamo's indexer and trl's templates need none of their
# declared dependencies, which would pin ours.
bench: .venv/tools .venv/release.built
	$(BIN)/pip install --quiet --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
	$(BIN)/pip install --quiet --no-deps trl==1.21.1
	$(PYTHON) -m venv .venv/gateway-peers
	.venv/gateway-peers/bin/pip install --quiet smg==1.13.0 vllm-router==0.2.0
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM3-3B --include '*.json' --include '*.jinja'
	for crate in benches/*/Cargo.toml; do cargo fetch --locked --manifest-path $$crate || exit; done
	$(BIN)/python -m benches $(ARGS)

fuzz:
	cargo fuzz --version || cargo install --locked cargo-fuzz
	for target in $$(cargo fuzz list --fuzz-dir rust/fuzz); do \
		cargo fuzz run --fuzz-dir rust/fuzz --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The package, built with one Cargo profile at a time. Tests take `quick`, which checks the index's invariants.
.venv/%.built: pyproject.toml $(CORE_SOURCES) | $(BIN)/python
	@echo "Building kvconductor; the first build takes a few minutes."
	rm -f .venv/*.built
	MATURIN_PEP517_ARGS="--profile $*" $(BIN)/pip install --quiet --editable .
	touch $@

.venv/tools: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group dev
	touch $@
