"""Apply the FP8 block scale when an unquantized Linear, such as the DSA indexer's wk, loads."""
