"""Lets a node's fingerprint follow files whose names are not known until it runs."""

from collections.abc import Callable

MAX_FILES = 10_000  # as many as a table has rows. Each is looked at whenever a workflow is queued.


class Watch:
    """ComfyUI asks for a fingerprint before a linked name is computed, or a saved file named."""

    def __init__(self, mark_of: Callable[[str], object]) -> None:
        self._mark_of = mark_of
        self._marks: dict[str, object] = {}
        self._version = 0

    def add(self, name: str) -> None:
        if name not in self._marks and len(self._marks) >= MAX_FILES:
            self._start_again()
        self._marks.setdefault(name, self._mark_of(name))

    def version(self) -> int:
        """Rises when a file that was added has changed or gone."""
        if any(self._mark_of(name) != mark for name, mark in self._marks.items()):
            self._start_again()
        return self._version

    def fingerprint(self, name: str | None) -> object:
        """For an input that names a file. It is None while it is linked."""
        return self.version() if name is None else self._mark_of(name)

    def _start_again(self) -> None:
        self._marks.clear()
        self._version += 1
