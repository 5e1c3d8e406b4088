# Each target first sets up what it needs. Without make: python devtools/run.py TARGET [ARGS]
PYTHON ?= python3

.PHONY: test demo benchmark bits labels workflows messages setup
test demo benchmark bits labels workflows messages setup:
	@$(PYTHON) devtools/run.py $@ $(ARGS)
