"""Size a one-model draft's KV cache with the manager class that will hold it."""
