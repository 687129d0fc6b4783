"""What tests/integration/test_shell_examples.py needs to run the manual's shell examples.

`runner.py` runs a page. `guides.py` has the set-ups of the README and docs/guides, and
`reference.py` those of every other page. A set-up gives a page the files and servers that its
reader would have, and replaces the names of outside hosts with ones on loopback. Both modules have:

- `SET_UPS`, whose `page` decorator registers a page's set-up. A page that needs none has none.
- `NOT_RUN`: the starts of lines that are left out on every page, each with its reason.
- `PAGES_NOT_RUN`: the pages that are left out whole, each with its reason.
"""
