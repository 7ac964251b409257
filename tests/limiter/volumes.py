"""Lays out the limiter's folder as the kubelet lays out a projected volume."""

import shutil
import tempfile
from pathlib import Path

from gpudeck.limiter.files import CARDS_FILE, MEMORY_FILE

LIBRARY_IN_POD = "limiter-amd64-0123456789ab.so"


def shared_ledger(folder):
    """Returns the ledger of the processes whose library lies in `folder`."""
    status = folder.stat()
    return Path(f"/dev/shm/.gpudeck-ledger-{status.st_dev}-{status.st_ino}")


class Volume:
    def __init__(self, folder, built, environment):
        self.folder = folder
        self.ledger = shared_ledger(folder)
        self.environment = dict(environment)
        preloaded = [*environment.get("LD_PRELOAD", "").split(), str(folder / LIBRARY_IN_POD)]
        self.environment["LD_PRELOAD"] = ":".join(preloaded)
        self._built = built
        for name in (LIBRARY_IN_POD, CARDS_FILE, MEMORY_FILE):
            (folder / name).symlink_to(f"..data/{name}")

    def write(self, mib, cards="all"):
        """Replaces every file at once, and deletes the old files."""
        earlier = list(self.folder.glob("..version*"))
        version = Path(tempfile.mkdtemp(prefix="..version", dir=self.folder))
        version.chmod(0o755)
        shutil.copy(self._built / "limiter.so", version / LIBRARY_IN_POD)
        (version / CARDS_FILE).write_text(cards)
        (version / MEMORY_FILE).write_text(str(mib))
        (self.folder / "..next").symlink_to(version.name)
        (self.folder / "..next").replace(self.folder / "..data")
        for old in earlier:
            shutil.rmtree(old)
