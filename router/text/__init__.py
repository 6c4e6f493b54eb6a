"""Text in and out: from a chat to a request's record, and from tokens to text, reasoning and tool calls."""
