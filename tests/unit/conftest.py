import pytest


@pytest.fixture(autouse=True)
def no_failure_is_swallowed(caplog, request):
    """Fails a test in which gpudeck logged an exception, as its loops do before they carry on.

    A test that provokes an exception names the type: `@pytest.mark.logs_failure(of=KeyError)`.
    """
    yield
    marker = request.node.get_closest_marker("logs_failure")
    expected_types = {marker.kwargs["of"]} if marker else set()
    failures = [record for record in caplog.get_records("call") if record.exc_info]
    logged_types = {record.exc_info[0] for record in failures}
    assert logged_types == expected_types, "\n".join(str(record.exc_text) for record in failures)
