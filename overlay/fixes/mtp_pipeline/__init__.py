"""The `mtp-pipeline` fix: MTP drafts under pipeline parallelism."""
