"""File names for pictures made from the user's images."""

from collections import Counter
from pathlib import Path

from rarebox.data.tree import fold
from rarebox.data.writers import safe_stem


class FreeNames:
    """Gives paths in one flat folder, so that no name can leave it and no two can meet."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder, self.uses = folder, Counter[str]()

    def path_for(self, name: str, suffix: str) -> Path:
        stem = wanted = safe_stem(name)
        while self.uses[fold(stem + suffix)]:
            self.uses[fold(wanted + suffix)] += 1
            stem = f"{wanted}-{self.uses[fold(wanted + suffix)]}"
        self.uses[fold(stem + suffix)] += 1
        return self.folder / (stem + suffix)
