"""The REST API, and the HTTP plumbing that every protocol shares."""
