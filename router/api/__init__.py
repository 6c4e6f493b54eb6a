"""The HTTP API: authentication, the admin routes, and a package for each dialect."""
