"""The prefix cache's third tier: a file for each block, in a folder that workers may share.

The engine's thread never touches the folder. Whatever does runs on threads that nobody waits for without a deadline.
"""
