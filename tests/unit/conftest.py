import pytest


@pytest.fixture
def no_failure_is_swallowed(caplog):
    yield
    assert [each.exc_text for each in caplog.get_records("call") if each.exc_info] == []
