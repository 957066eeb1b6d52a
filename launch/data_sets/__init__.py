"""Training data: from files and hub names to rows, to tokens, to the file that all ranks map."""
