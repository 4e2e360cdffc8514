"""The story of the notebook `overlap`: a recommender's step, with a prefetch beside it."""
