"""A host function's annotations as its contract: they check its arguments, and describe it."""
