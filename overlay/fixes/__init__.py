"""One folder for each fix: its description, its detector, its hook and its probe."""
