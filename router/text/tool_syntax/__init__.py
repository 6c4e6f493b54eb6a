"""The few kinds of syntax that tool formats are made of, and how each is read, written and enforced."""
