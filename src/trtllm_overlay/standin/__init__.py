"""A miniature of our own, laid out like the real image. It tests the machinery; it says nothing about upstream."""
