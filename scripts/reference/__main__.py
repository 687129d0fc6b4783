from pathlib import Path

from reference import pages

for name, text in pages().items():
    path = Path(__file__).parents[2] / name
    if not path.exists() or path.read_text() != text:  # tests may be reading it
        path.write_text(text)
        print(f"Wrote {name}.")
