BIN := .venv/bin

.PHONY: setup demo test lint bench airflow cluster check-install requirements
.NOTPARALLEL:

setup:
	@bash infra/setup.sh

demo: setup
	$(BIN)/clickmill demo --engine spark

# xdist would start the files with the fewest tests last, and those are the slowest.
test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	bash benchmarks/training/peers/setup.sh
	$(BIN)/python -m benchmarks $(or $(SUITES),training workers end-to-end)

airflow: setup
	bash infra/airflow.sh

cluster: setup
	bash infra/cluster.sh $(PYTEST_ARGS)

check-install: setup
	bash infra/check_install.sh

# Run this after changing the dependencies in pyproject.toml. Versions that still fit are kept.
requirements:
	bash infra/uv.sh pip compile pyproject.toml --all-extras --group dev --python-version 3.15 \
		--no-header --no-annotate --quiet --output-file infra/requirements.txt
