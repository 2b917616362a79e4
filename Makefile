PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode

.PHONY: demo test lint test-peers

demo: .venv/base-installed
	$(BIN)/chainlift demo --out demo

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-peers: .venv-peers/installed
	.venv-peers/bin/pytest -q tests/stats/test_conventions.py tests/test_paper_protocol.py

# Any Python can bootstrap uv. It runs outside the checkout, where pyenv would demand the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv finds the Python that .python-version names, or downloads it.
.venv/pyvenv.cfg .venv-peers/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed $(@D)

.venv/base-installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --python .venv --editable .
	touch $@

.venv/dev-installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --python .venv --editable '.[delta,export,ray,serve,torch,tune]' --group dev
	touch $@

# EconML and scikit-uplift do not run on scikit-learn 1.10, so the peer libraries have their own environment.
.venv-peers/installed: pyproject.toml .venv-peers/pyvenv.cfg | $(UV)
	echo 'scikit-learn<1.10' > .venv-peers/overrides.txt
	$(INSTALL) --python .venv-peers --overrides .venv-peers/overrides.txt \
		--editable '.[export,serve,torch,tune]' --group dev --group peers
	touch $@
