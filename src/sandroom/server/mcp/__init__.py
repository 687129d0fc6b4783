"""The Model Context Protocol: tools for a model, on stdio or over HTTP."""
