"""Tell from a checkpoint, serve options or a running server which of the bugs an operator has."""
