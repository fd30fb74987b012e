"""`python -m manual` writes the generated pages of the manual. Commit the result."""

from manual.pages import DOCS, generate, load_source

pages = generate(load_source())
for path, text in pages.items():
    (DOCS / path).write_text(text, encoding="utf-8")
print(f"Wrote {len(pages)} pages under {DOCS}.")
