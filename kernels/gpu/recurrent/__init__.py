"""The recurrences in Triton, in chunks at absolute positions: `convolve`, `solve`, `scan`, and then a norm.

With S the state before a chunk, and its tokens as the rows of Q, K and V, the delta rule comes to

    news = solver @ (V - recall * (K @ S))
    out = reach * (Q @ S) + scores @ news
    S = fade * S + K.T @ (weight * news)

and Mamba-2 to the same with `news = V`. `solver` and `scores` are lower triangular, and the others have a number for
each token, or for `fade` one. They need no state, and take in the lengths of Q and K.

A token always has the same row of the same chunk, and later rows reach it only as products with zero. So a step that
ends within a chunk gives the bits that the whole chunk would, and the next step takes the chunk from its start again.
Prefill and decode run the same kernels.
"""
