PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow bench bench-short gpu-check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python -m backflow.run experiment=demo out=outputs/demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.speed_paths
	$(BIN)/python -m benchmarks.speed_library

bench-short: .venv/installed
	$(BIN)/python -m benchmarks.speed --models smallcnn mobilenetv2 --regimes standard

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check
