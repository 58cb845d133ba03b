"""Where the tokens of sequences come from: the documents of a dataset, or flat files."""
