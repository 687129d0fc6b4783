"""A Kubernetes cluster in namespaces of its own, with the chart installed."""
