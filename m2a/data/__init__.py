"""Reading files, and turning their rows into labels and token ids. Nothing here is public."""
