"""Tools that only some machines have."""

import os
import platform
import sys

import pytest


def need(available, package):
    """CI installs every tool, so there a missing one is a failure."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("runs from x86-64 Linux")
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {package}")
