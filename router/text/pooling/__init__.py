"""The inputs and results of embeddings and reranking."""
