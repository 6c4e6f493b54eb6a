"""What turns an image into the rows that stand in for its tokens."""
