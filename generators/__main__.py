from generators.files import fresh_texts

for path, text in fresh_texts().items():
    path.write_text(text)
