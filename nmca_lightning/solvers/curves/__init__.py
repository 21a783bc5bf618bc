"""Each channel's curve: the list of kinds, and their contest on held-out rows."""
