"""`baton batch`: answers a file of requests in OpenAI's batch format, and resumes after a kill."""
