"""What each story's result looks at, in the words with which its page opens."""

TOPICS = {
    "addresses": "where elements lie",
    "benchmark": "speed against peers",
    "cache_checks": "the cache's answers",
    "cache_hit_rates": "hit rates",
    "cache_upkeep": "a cache's upkeep",
    "check_kernel": "the kernel's answers",
    "chunk_sizes": "every chunk size",
    "grain_model": "the cost of threads",
    "growth": "growth with size",
    "identity_test": "the identity test",
    "model_atlas": "sequences and batches",
    "scramble": "a mistaken format",
    "search_costs": "probes for each limit",
    "search_steps": "the order of the search",
    "skipping_decisions": "skipped work",
    "strides": "strides",
}
