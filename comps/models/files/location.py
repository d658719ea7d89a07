"""Where a model's or an adapter's files are: in a folder, or at one commit on the hub."""

from dataclasses import dataclass
from pathlib import Path

from ...common.errors import VlmeshError
from . import hub


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    commit: str | None = None
    """None for a folder of the user's."""

    @classmethod
    def find(cls, name: str, revision: str | None, small_files: list[str], main_file: str) -> "Location":
        """From the hub, the files that match `small_files` come down at once."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder)
        if folder.exists():
            raise VlmeshError(f"{name} is a file; give the folder that holds {main_file}")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise VlmeshError(f"there is no folder {name}")
        snapshot = hub.download_snapshot(name, revision, small_files)
        return cls(name, snapshot, snapshot.name)

    def has(self, file: str) -> bool:
        """Downloaded or not."""
        return (self.folder / file).exists() or (self.commit is not None and hub.has_file(self.name, self.commit, file))

    def files(self, suffix: str) -> list[str]:
        """Those whose names end so, as far as they are known without a request."""
        listed = hub.listed_files(self.name, self.commit) if self.commit else []
        here = [path.name for path in self.folder.glob(f"*{suffix}")]
        return sorted({name for name in listed + here if name.endswith(suffix)})

    def fetch(self, file: str) -> Path:
        """Its path, after a download if need be. A folder may lack it."""
        path = self.folder / file
        return path if path.exists() or self.commit is None else hub.download_file(self.name, self.commit, file)
