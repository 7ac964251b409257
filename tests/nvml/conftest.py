import ctypes

import pynvml
import pytest

from tests.nvml.standin import StandIn


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = StandIn(tmp_path)
    monkeypatch.setattr("gpudeck.agent.hardware.nvml.PCI_DEVICES", tmp_path)
    monkeypatch.setenv("STANDIN_NVML_STATE", str(driver.state))
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(driver.library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    yield driver
    driver.unload()
