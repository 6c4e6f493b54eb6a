"""The Ray Serve application, the workers that it hosts, and the command line. Only this package imports Ray."""
