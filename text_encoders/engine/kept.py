"""What an engine keeps of earlier passes, in system memory."""

from collections.abc import Sequence

from torch import Tensor

from ..cache import keys
from ..cache.beginnings import Beginnings, Rows
from ..cache.store import DiskStore
from ..models.spans import Beginning
from .pictures import Picture

# At the published sizes a token takes 120 kB (Qwen2.5-VL) to 430 kB (MiniMax H3).
_TEMPLATE_BYTES = 64_000_000
_RECENT_BYTES = 256_000_000
_PICTURE_BYTES = 1_400_000_000  # three pictures of 1,024 tokens, for any target
_TOWER_BYTES = 400_000_000  # its output takes up to 80 kB a token


class SharedBeginnings:
    def __init__(self, store: DiskStore | None) -> None:
        self._store = store
        self._templates: Beginnings[Beginning] = Beginnings(_TEMPLATE_BYTES)
        self.recent: Beginnings[Beginning] = Beginnings(_RECENT_BYTES)
        self.pictures: Beginnings[Beginning] = Beginnings(_PICTURE_BYTES)  # up to the last one
        self.tower_outputs: Beginnings[Tensor] = Beginnings(_TOWER_BYTES)  # by one picture's key

    def template(self, context: str, ids: Rows) -> Beginning | None:
        found = self._templates.get(context, ids)
        key = keys.of_template(context, ids)
        if found is None and self._store and (stored := self._store.get(key)):
            found = Beginning(**stored)
            self._templates.put(context, ids, found, found.size)
        return found

    def keep_template(self, context: str, ids: Rows, template: Beginning) -> None:
        self._templates.put(context, ids, template, template.size)
        if self._store is not None:
            self._store.put(keys.of_template(context, ids), vars(template))

    def longest(self, context: str, rows: Rows) -> Beginning | None:
        """As many leading rows as any kept prompt has in common with these."""
        found = [shelf.longest_shared(context, rows) for shelf in (self.recent, self.pictures)]
        kept, shared = max(found, key=lambda each: each[1])
        return kept.first(shared) if kept else None

    def has_seen(self, pictures: Sequence[Picture]) -> bool:
        """Whether the tower will probably not have to run."""
        return all(self.tower_outputs.knows([picture.key]) for picture in pictures)

    def forget(self) -> None:
        for shelf in (self._templates, self.recent, self.pictures, self.tower_outputs):
            shelf.clear()
