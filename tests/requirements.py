import os

import pytest


def require(present, reason):
    """A user's machine may lack it. CI's may not."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
