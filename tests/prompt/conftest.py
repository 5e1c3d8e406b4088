"""A test that takes `vendor_case` or `lettering_case` runs once for each row in cases/."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "cases"


def read_cases(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_bytes().splitlines()]


def pytest_generate_tests(metafunc):
    if "vendor_case" in metafunc.fixturenames:
        metafunc.parametrize("vendor_case", read_cases("vendor_tokens"), ids=lambda row: row["id"])
    if "lettering_case" in metafunc.fixturenames:
        misread = pytest.mark.xfail(strict=True, reason="the reader is known to misread this")
        rows = [
            pytest.param(row, id=f"{name}:{line}", marks=[misread] if "misread" in row else [])
            for name in ("lettering", "lettering_mixed", "lettering_meant")
            for line, row in enumerate(read_cases(name), 1)
        ]
        metafunc.parametrize("lettering_case", rows)


@pytest.fixture(scope="session")
def vendor_cases():
    return read_cases("vendor_tokens")
