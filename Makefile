# Each target first sets up what it needs. Without make: python devtools/run.py TARGET [ARGS]
PYTHON ?= python3

.PHONY: test demo benchmark bits setup
test demo benchmark bits setup:
	@$(PYTHON) devtools/run.py $@ $(ARGS)
