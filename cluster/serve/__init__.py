"""The Ray Serve application: its deployments, and how their replicas start, scale and stop."""
