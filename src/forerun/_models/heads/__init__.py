"""The kinds of draft head, a file for each."""
