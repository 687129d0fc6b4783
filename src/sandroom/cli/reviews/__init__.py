"""`wrap --review`: saves what a command changed, shows it, and applies it if the user agrees.

`keeper` captures the changes into the `store`, `grouping` decides what is shown and what is held
back, `display` prints them, and `applying` writes them to the project.
"""
