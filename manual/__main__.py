"""`python -m manual` writes the generated pages of the reference. Commit the result."""

from manual.pages import FOLDER, generate

pages = generate()
FOLDER.mkdir(exist_ok=True)
for file in FOLDER.glob("*.md"):
    if file.name not in pages:
        file.unlink()
for name, text in pages.items():
    (FOLDER / name).write_text(text, encoding="utf-8")
print(f"Wrote {len(pages)} pages to {FOLDER}.")
