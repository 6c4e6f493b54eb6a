"""The ingress: the HTTP API, text in and out, placement and the registry. It imports no tensor framework."""
