"""Opening, checking and writing checkpoint directories and their cards."""
