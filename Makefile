# ROUTE=conda|venv and TORCH=cpu|cuda override what scripts/env.sh finds for itself.
BIN := $(CURDIR)/.venv/bin
RANKS ?= 2

# These targets stay on one machine, which may be a container: root, few cores, no network.
LOCAL := PATH="$(BIN):$$PATH" OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=^tcp,openib \
	OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

.PHONY: env demo docs test test-long test-lowest gpu-check

env: .venv/extras.done

demo: .venv/base.done
	$(LOCAL) mpirun -n $(RANKS) reion run demo --out runs/demo

docs: env
	$(LOCAL) sphinx-build --fail-on-warning --quiet docs build/docs

test: env docs
	$(LOCAL) ruff check .
	$(LOCAL) ruff format --check .
	$(LOCAL) mypy
	$(LOCAL) lint-imports --no-logo
	$(LOCAL) pytest --numprocesses 2 --dist loadfile

test-long: env
	$(LOCAL) pytest -m long

test-lowest: env
	$(LOCAL) bash scripts/lowest.sh

# MINUTES=10 stops after that long, MINIATURE=1 rehearses on a CPU, and OUT=FOLDER is where the results go.
gpu-check: env
	$(LOCAL) python benchmarks/gpu_check.py $(if $(OUT),--out "$(OUT)") $(if $(MINUTES),--minutes $(MINUTES)) \
		$(if $(MINIATURE),--miniature)

.venv/base.done: .python-version setup.cfg scripts/env.sh
	bash scripts/env.sh base
	touch $@

.venv/extras.done: .venv/base.done
	bash scripts/env.sh extras
	touch $@
