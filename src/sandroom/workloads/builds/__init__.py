"""Makes images: from OCI layers, and from steps that run in rooms."""
