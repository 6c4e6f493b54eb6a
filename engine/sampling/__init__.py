"""What decides a sequence's next token besides its logits: penalties, grammars, filters, and its logprobs."""
