from generators.files import fresh_texts


def test_no_generated_file_is_stale():
    stale = [path.name for path, text in fresh_texts().items() if path.read_text() != text]
    assert stale == [], "run make generate"
