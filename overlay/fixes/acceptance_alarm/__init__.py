"""Warn when speculative decoding has almost none of its drafts accepted."""
